"""`regraft run`: executes a graph file on local ranks, and prints what it gives."""

import argparse
import re
from pathlib import Path

import safetensors.torch
import torch

from regraft._cli.run_graph import Setup, count_ranks, outer_graphs, run_graph
from regraft._compat.literals import to_word
from regraft._config.rules import load_rules
from regraft._distributed.local_ranks import Results
from regraft._engine import Module
from regraft._runtime import stream_text
from regraft._support.errors import Error
from regraft._support.files import read_input, write_atomically
from regraft._support.progress import progress

_MOST_ELEMENTS_SHOWN = 8


def run_command(arguments: argparse.Namespace) -> bool:
    module = load_rules([]).read(*read_input(arguments.file))
    name = _choose_graph(module, arguments.graph)
    if arguments.streams and arguments.output:
        raise Error("--streams runs nothing, so there is nothing for -o to hold")
    if arguments.streams:
        print(stream_text(module, name), end="")
        return True
    world = count_ranks(module.nodes(name), arguments.ranks)
    _check_device(arguments.device, world)
    given = _read_tensors(arguments.inputs) if arguments.inputs else {}
    with progress("running the graph"):
        setup = Setup(world, arguments.seed, dict(arguments.size), given, device=arguments.device)
        by_rank = run_graph(module, name, setup)
    for rank, results in enumerate(by_rank):
        for key, tensor in results.items():
            print(f"rank {rank}: " * (world > 1) + f"{key} : {_summary(tensor)}")
    if arguments.output:
        named = {
            f"{key}/{rank}": tensor
            for rank, results in enumerate(by_rank)
            for key, tensor in results.items()
        }
        write_atomically(arguments.output, safetensors.torch.save(named))
    return True


def _check_device(device: str, world: int) -> None:
    """Counting the GPUs does not start CUDA, which the forked ranks could then not use."""
    if device == "cpu":
        return
    if (parts := re.fullmatch(r"cuda(?::(\d{1,2}))?", device)) is None:
        raise Error(f"the device is cpu, cuda or cuda:INDEX, not '{device}'")
    if parts[1] and world > 1:
        raise Error(f"each of the {world} ranks takes a GPU of its own: write --device cuda")
    if not torch.backends.cuda.is_built():
        raise Error(f"--device {device} needs a CUDA build of PyTorch, which this is not")
    needed, found = int(parts[1] or 0) + world, torch.cuda.device_count()
    if found < needed:
        raise Error(f"this needs {needed} GPU{'s' * (needed > 1)}, and the machine has {found}")


def _read_tensors(path: Path) -> Results:
    try:
        return safetensors.torch.load(path.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise Error(f"{path}: error: cannot read the tensors: {error}") from error


def _choose_graph(module: Module, wanted: str | None) -> str:
    names = module.graphs()
    choices = outer_graphs(module) if wanted is None else [name for name in names if name == wanted]
    if len(choices) != 1:
        raise Error(f"choose a graph with --graph: the file has {', '.join(names)}")
    return choices[0]


def _summary(tensor: torch.Tensor) -> str:
    type = f"{to_word(tensor.dtype).name}{list(tensor.shape)}"
    numbers = tensor.flatten().to(torch.complex128 if tensor.is_complex() else torch.float64)
    if len(numbers) <= _MOST_ELEMENTS_SHOWN:
        return f"{type} = [{', '.join(f'{number:.6g}' for number in numbers.tolist())}]"
    return f"{type}, mean {numbers.mean().item():.6g}, norm {numbers.norm().item():.6g}"
