"""`regraft run`: executes a graph file on local ranks, and prints what it gives."""

import argparse
import contextlib
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.multiprocessing.spawn import (
    ProcessExitedException,
    ProcessRaisedException,
    start_processes,
)

from regraft._engine import Module
from regraft._errors import Error
from regraft._files import write_atomically
from regraft._literals import to_word
from regraft._placement import group_name
from regraft._rules import load_rules
from regraft._run_inputs import Inputs, key_of
from regraft._runtime import Program, Transport
from regraft._terms import GraphName, Node, spell

_MOST_RANKS = 64
_MOST_ELEMENTS_SHOWN = 8

Results = dict[str, torch.Tensor]


def run_command(arguments: argparse.Namespace) -> None:
    if arguments.device != "cpu":
        raise Error(f"this command runs on the CPU only, not on {arguments.device}")
    module = _read(arguments.file)
    name = _choose_graph(module, arguments.graph)
    nodes = module.nodes(name)
    world = _count_ranks(nodes, arguments.ranks)
    program = Program(module, name, True)
    given = _read_tensors(arguments.inputs) if arguments.inputs else {}

    def run_rank(rank: int, group: str) -> Results:
        torch.manual_seed(arguments.seed + rank)
        inputs = Inputs(nodes, given, dict(arguments.size), arguments.seed, rank, world)
        try:
            return _run_step(program, nodes, inputs, Transport(group))
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            raise Error(str(error)) from error

    by_rank = [run_rank(0, "")] if world == 1 else _on_ranks(world, run_rank)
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


def _read(file: str) -> Module:
    try:
        content = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    except OSError as error:
        raise Error(f"{file}: error: cannot read the file: {error.strerror}") from error
    return load_rules([]).read("<stdin>" if file == "-" else file, content)


def _read_tensors(path: Path) -> Results:
    try:
        return safetensors.torch.load(path.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise Error(f"{path}: error: cannot read the tensors: {error}") from error


def _choose_graph(module: Module, wanted: str | None) -> str:
    names = module.graphs()
    arguments = (a for name in names for node in module.nodes(name) for a in node.arguments)
    nested = {argument.name for argument in arguments if isinstance(argument, GraphName)}
    choices = [name for name in names if name == wanted or (wanted is None and name not in nested)]
    if len(choices) != 1:
        raise Error(f"choose a graph with --graph: the file has {', '.join(names)}")
    return choices[0]


def _count_ranks(nodes: Sequence[Node], wanted: int | None) -> int:
    sized = ("comm.all_gather", "comm.reduce_scatter", "comm.all_to_all")
    planned = next((node.arguments[1] for node in nodes if node.op in sized), None)
    world = wanted or planned or 1
    if planned not in (None, world):
        raise Error(f"the graph is planned for {planned} ranks, not for {world}")
    if not isinstance(world, int) or not 1 <= world <= _MOST_RANKS:
        raise Error(f"this command starts 1 to {_MOST_RANKS} ranks, not {spell(world)}")
    return world


def _run_step(
    program: Program, nodes: Sequence[Node], inputs: Inputs, transport: Transport
) -> Results:
    produced = program.forward(inputs.of_phase(backward=False), transport)
    count = len(produced) - len(program.saved())
    results = {f"output.{index}": value for index, value in enumerate(produced[:count])}
    gradients = program.backward(produced[count:] + inputs.of_phase(backward=True), transport)
    definitions = {node.results[0].name: node for node in nodes if node.op in ("param", "input")}
    targets = [definitions[node.arguments[0].name] for node in nodes if node.op == "grad"]
    for target, gradient in zip(targets, gradients, strict=True):
        sharded = "rows" in target.tags
        whole = transport.all_gather(gradient, target.tags["rows"]) if sharded else gradient
        results[f"grad.{key_of(target)}"] = whole
    return {
        key: torch.as_tensor(value).clone(memory_format=torch.contiguous_format)
        for key, value in results.items()
        if value is not None
    }


def _on_ranks(world: int, run_rank: Callable[[int, str], Results]) -> list[Results]:
    """The ranks are forked, so they share the prepared program. The first failure ends them all."""

    def main(rank: int, folder: Path) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)
        dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=world)
        try:
            results = run_rank(rank, group_name(init_device_mesh("cpu", (world,))))
        except Error as error:
            with contextlib.suppress(FileExistsError), (folder / "error").open("x") as file:
                file.write(str(error))
            sys.exit(1)
        torch.save(results, folder / str(rank))
        dist.barrier()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
        try:
            start_processes(main, (folder,), nprocs=world, start_method="fork")
        except (ProcessExitedException, ProcessRaisedException) as failure:
            told = folder / "error"
            raise Error(
                told.read_text() if told.exists() else f"a rank failed: {failure}"
            ) from failure
        return [torch.load(folder / str(rank)) for rank in range(world)]


def _summary(tensor: torch.Tensor) -> str:
    type = f"{to_word(tensor.dtype).name}{list(tensor.shape)}"
    numbers = tensor.flatten().to(torch.complex128 if tensor.is_complex() else torch.float64)
    if len(numbers) <= _MOST_ELEMENTS_SHOWN:
        return f"{type} = [{', '.join(f'{number:.6g}' for number in numbers.tolist())}]"
    return f"{type}, mean {numbers.mean().item():.6g}, norm {numbers.norm().item():.6g}"
