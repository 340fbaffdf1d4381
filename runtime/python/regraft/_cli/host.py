"""The process that the command asks about models, types and elements. engine/cli/host.hpp has the
protocol. Each library is imported at the first question that needs it."""

import gc
import os
import signal
import socket
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from regraft._config.rule_set import standard_dialects
from regraft._engine import spell
from regraft._ir.terms import Node
from regraft._support.errors import Error
from regraft._support.installation import torch_mismatch

if TYPE_CHECKING:
    from regraft._onnx.importer import Imported


class _Host:
    def __init__(self) -> None:
        self._model: Imported | None = None

    def read(self, path: str, _: str) -> tuple[str, str]:
        from regraft._onnx.files import ModelFile
        from regraft._onnx.importer import import_model

        self._model = import_model(ModelFile(path))
        return "ok", self._model.text

    def write(self, path: str, text: str) -> tuple[str, str]:
        from regraft._onnx.exporter import export_model

        assert self._model is not None
        export_model(self._model, standard_dialects().parse(text), path)
        return "ok", ""

    def types(self, text: str, _: str) -> tuple[str, str]:
        nodes = standard_dialects().parse(text).nodes()
        found = _library(nodes).infer_types(nodes)
        if isinstance(found, str):
            return "refused", found
        return ("unknown", "") if found is None else ("ok", f"[{', '.join(found)}]")

    def evaluate(self, text: str, _: str) -> tuple[str, str]:
        nodes = standard_dialects().parse(text).nodes()
        found = _library(nodes).evaluate(nodes)
        return ("unknown", "") if found is None else ("ok", spell(found))


def _library(nodes: list[Node]) -> Any:
    """The module that knows the operator of a graph's one call."""
    if nodes[-2].op.startswith("onnx."):
        from regraft._onnx import calls

        return calls
    if mismatch := torch_mismatch():
        raise ImportError(mismatch)
    from regraft._cli import torch_calls

    return torch_calls


def _fields(channel: socket.socket) -> Iterator[str]:
    pending = bytearray()
    while received := channel.recv(2**20):
        *ended, rest = received.split(b"\0")
        for end in ended:
            yield os.fsdecode(bytes(pending + end))
            pending.clear()
        pending += rest


def serve() -> None:
    signal.signal(signal.SIGINT, lambda number, _: sys.exit(128 + number))
    gc.disable()  # it would go through every node of a model again and again, and free nothing
    host, channel = _Host(), socket.socket(fileno=0)
    fields = _fields(channel)
    for verb, first, second in zip(fields, fields, fields, strict=False):
        try:
            status, text = getattr(host, verb)(first, second)
        except Error as error:
            status, text = "error", str(error).removeprefix(f"{first}: error: ")
        except ImportError as error:
            status, text = "missing", f"there is no {error.name}" if error.name else str(error)
        channel.sendall(os.fsencode(f"{status}\0{text.replace(chr(0), '')}\0"))
    os._exit(0)  # freeing a model takes as long as reading it
