"""Keeps step graphs on disk, as they are before the step's rules.

Dynamo reads the model's code on every run, and the forward stage's rules run too. The key is the
graph that those two give, so no change to a model, a source file or a rule can go unseen.
"""

import functools
import hashlib
import json
import platform
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node

from regraft._compat import aot
from regraft._compat.modes import Modes
from regraft._compat.symbols import Symbols
from regraft._engine import VERSION, Rules
from regraft._fx.blocks import site_of
from regraft._fx.description import Description
from regraft._fx.nodes import example, placeholders, storage
from regraft._fx.step import Names, Step
from regraft._fx.writer import Source, Types
from regraft._support.errors import Error
from regraft._support.installation import PACKAGE
from regraft._support.store import Store

_FIELDS = ("sources", "differentiable", "tangent_orders", "gradients")


class CacheEntry:
    """That of one graph, made just before it would be differentiated."""

    def __init__(self, store: Store, name: str, graph: GraphModule, names: Names) -> None:
        def origin(node: Node) -> Mapping[str, object]:
            return {**names.origins(node), "block": site_of(node)}

        self._store, self._name, self._symbols = store, name, Symbols()
        description = Description(graph, origin)
        tensors = (
            e for node in placeholders(graph) if isinstance(e := example(node), torch.Tensor)
        )
        gpus = sorted({tensor.device.index for tensor in tensors if tensor.is_cuda})
        parts = [
            *(_installation(), aot.settings(), Modes.now()),
            [torch.cuda.get_device_name(index) for index in gpus],
            *(name, names.parameters, names.inputs, sorted(names.frozen), sorted(names.lasting)),
            *(description.text, _aliases(graph), self._symbols.facts()),
        ]
        text = "\n".join(map(str, parts)).encode(errors="backslashreplace")
        self._key = hashlib.sha256(text).hexdigest() if description.is_closed else None

    def load(self, rules: Rules) -> Step | None:
        if self._key is None or (content := self._store.read(self._key)) is None:
            return None
        try:
            return self._decode(json.loads(content), rules)
        except (ValueError, LookupError, TypeError, Error):
            return None

    def _decode(self, stored: dict[str, Any], rules: Rules) -> Step | None:
        source, symbols = Source(text=stored["graph"]), self._symbols
        source.module(rules)
        expressions = {name: symbols.read(spelt) for name, spelt in stored["symbols"].items()}
        step = Step(
            self._name,
            source,
            Types({name: symbols.number(each) for name, each in expressions.items()}),
            epilogue=aot.Epilogue(stored["written"], stored["grad_mode"]),
            gradient_sources=list(map(frozenset, stored["gradient_sources"])),
            **{field: stored[field] for field in _FIELDS},
        )
        return step if symbols.assume(stored["guards"]) else None

    def save(self, step: Step) -> None:
        """Unless it holds what only this process has."""
        if self._key is None or step.constants or step.epilogue.views:
            return
        try:
            symbols = {name: self._symbols.spell(each) for each, name in step.types.names.items()}
            guards = self._symbols.new_guards()
        except KeyError:
            return
        stored = {field: getattr(step, field) for field in _FIELDS} | {
            "graph": step.source.text,
            "symbols": symbols,
            "guards": guards,
            "written": step.epilogue.written,
            "grad_mode": step.epilogue.grad_mode,
            "gradient_sources": list(map(sorted, step.gradient_sources)),
        }
        self._store.write(self._key, json.dumps(stored).encode())


def _aliases(graph: GraphModule) -> list[int]:
    """For each input, the first with its storage."""
    first: dict[object, int] = {}
    return [first.setdefault(storage(n) or n, i) for i, n in enumerate(placeholders(graph))]


@functools.cache
def _installation() -> str:
    """All code that differentiating runs. Ours may be a checkout that is being edited."""
    own = hashlib.sha256()
    for folder in ("_backend", "_compat", "_fx", "_tracing", "rules/dialects"):
        for path in sorted((PACKAGE / folder).rglob("*")):
            own.update(path.read_bytes() if path.suffix in (".py", ".ops") else b"")
    versions = torch.__version__, torch.version.git_version, torch.version.cuda, sys.version
    return repr((VERSION, own.hexdigest(), *versions, platform.machine()))
