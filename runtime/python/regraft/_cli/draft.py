"""`regraft draft`: finds two functions and their examples, and writes the rule."""

import argparse
import ast
import functools
import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from regraft._cli.user_code import definitions_in, running_user_code
from regraft._compat.literals import from_word
from regraft._draft.api import draft
from regraft._draft.examples import Operand
from regraft._support.errors import Error
from regraft._support.files import check_output, write_output
from regraft._support.progress import progress

_TYPE = re.compile(r"(\w+)\[([\d, ]*)\]")


def draft_command(arguments: argparse.Namespace) -> bool:
    sources = [arguments.pattern, arguments.replacement, *filter(None, [arguments.inputs])]
    check_output(arguments.output, [source.rpartition(":")[0] for source in sources])
    logging.disable(logging.ERROR)  # PyTorch logs a traceback for each error that it then raises
    load = functools.cache(definitions_in)  # a file that registers an operator may run only once
    pattern, replacement, *makers = (_function(source, load) for source in sources)
    with running_user_code(sources[-1]), progress("tracing the functions"):
        inputs = makers[0]() if makers else {name: _example(text) for name, text in arguments.input}
        text = draft(pattern, replacement, inputs, name=arguments.name, stage=arguments.stage)
    write_output(arguments.output, text)
    return True


def _function(source: str, load: Callable[[str], Mapping[str, Any]]) -> Any:
    place, _, name = source.rpartition(":")
    if not place:
        raise Error(f"say which function of {source} is meant, as in {source}:pattern")
    with running_user_code(place):
        found = load(place).get(name)
    if not callable(found):
        raise Error(f"{place} has no function '{name}'")
    return found


def _example(text: str) -> object:
    """A tensor's type as a graph file spells it, a dtype, or a literal of Python's."""
    if found := _TYPE.fullmatch(text):
        if (dtype := _dtype(found[1])) is None:
            raise Error(f"'{found[1]}' is no dtype: write a type such as f32[2, 8]")
        return Operand(tuple(map(int, found[2].replace(",", " ").split())), dtype)
    try:
        return _dtype(text) or ast.literal_eval(text.capitalize() if text.isalpha() else text)
    except (ValueError, SyntaxError):
        if text.isidentifier():
            return text
        raise Error(f"'{text}' is neither a type such as f32[2, 8] nor a literal") from None


def _dtype(name: str) -> torch.dtype | None:
    try:
        return word if isinstance(word := from_word(name), torch.dtype) else None
    except RuntimeError:
        return None
