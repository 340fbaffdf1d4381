"""`regraft capture`: finds a model and its inputs, and writes their graph."""

import argparse
import functools
import importlib
import logging
import runpy
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from regraft._api import capture_stage
from regraft._cli.user_code import running_user_code
from regraft._compat import private
from regraft._compat.literals import from_word
from regraft._support.errors import Error
from regraft._support.files import check_output, write_output
from regraft._support.progress import progress


def capture_command(arguments: argparse.Namespace) -> bool:
    source: str = arguments.source
    capture = functools.partial(capture_stage, arguments.stage)
    check_output(arguments.output, [source, source.rpartition(":")[0]])
    is_function = source.endswith(".py") or (":" in source and not Path(source).exists())
    shaping = [
        f"--{name}"
        for name in ("batch", "length", "dtype", "autocast", "dynamic")
        if getattr(arguments, name)
    ]
    if shaping and (is_function or source.endswith(".pt2")):
        raise Error(
            f"{shaping[0]} is for a Hugging Face config, and this source has its own inputs"
        )
    logging.disable(logging.ERROR)  # PyTorch logs a traceback for each error that it then raises
    with running_user_code(source), progress("tracing the model"):
        if source.endswith(".pt2"):
            text = _from_export(source, capture)
        elif is_function:
            text = _from_function(source, capture)
        else:
            text = _from_config(source, arguments, capture)
    write_output(arguments.output, text)
    return True


def _from_function(source: str, capture: Callable[..., str]) -> str:
    place, _, name = source.rpartition(":")
    if not place:
        raise Error(f"say which function makes the model, as in {source}:build")
    is_file = place.endswith(".py")
    sys.path.insert(0, str(Path(place).parent) if is_file else "")
    defined = runpy.run_path(place) if is_file else vars(importlib.import_module(place))
    if not callable(defined.get(name)):
        raise Error(f"{place} has no function '{name}'")
    match defined[name]():
        case (nn.Module() as model, Mapping() as inputs):
            return capture(model, **inputs)
        case (nn.Module() as model, tuple() | list() as inputs):
            return capture(model, *inputs)
        case (nn.Module() as model, *inputs):
            return capture(model, *inputs)
    raise Error(f"{source} must return a model and its inputs: a tensor, a tuple or a dict")


def _from_export(path: str, capture: Callable[..., str]) -> str:
    if not Path(path).is_file():
        raise Error(f"{path}: error: there is no such file")
    program = torch.export.load(path)
    if program.example_inputs is None:
        raise Error(f"{path}: error: the program was saved without example inputs")
    args, kwargs = program.example_inputs
    traced = {
        node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")
    }
    for name, given in zip(
        program.graph_signature.user_inputs, private.tree_leaves((args, kwargs)), strict=True
    ):
        for dimension, size in enumerate(getattr(traced.get(name), "shape", ())):
            if isinstance(size, torch.SymInt):
                private.mark_dynamic(given, dimension)
    return capture(program.module(check_guards=False), *args, **kwargs)


def _from_config(source: str, arguments: argparse.Namespace, capture: Callable[..., str]) -> str:
    """Builds the model on fake tensors, so that it needs no weights and no memory for them."""
    import transformers

    if source.endswith(".json") and not Path(source).is_file():
        raise Error(f"{source}: error: there is no such file")
    config = transformers.AutoConfig.from_pretrained(source)
    config.use_cache = False
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    architecture = next(filter(None, named), None)
    with private.FakeTensorMode(allow_non_fake_inputs=True):
        dtype = from_word(arguments.dtype or "f32")
        if architecture is None:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        else:
            model = private.build_from_config(architecture, config, dtype)
        if model.main_input_name != "input_ids":
            raise Error(f"{type(model).__name__} does not take tokens: capture it from a function")
        ids = torch.zeros(arguments.batch or 1, arguments.length or 128, dtype=torch.int64)
        if arguments.dynamic:
            private.mark_dynamic(ids, 1)
        inputs: dict[str, Any] = {"input_ids": ids}
        if model.can_generate() or "MaskedLM" in type(model).__name__:
            inputs["labels"] = ids
        narrow = from_word(arguments.autocast or "bf16")
        with torch.autocast("cpu", narrow, enabled=arguments.autocast is not None):
            return capture(model.train(), **inputs)
