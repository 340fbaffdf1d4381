"""One graph as the rules rewrote it for one key, ready to run."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from regraft._compat import private
from regraft._config.rule_config import Options, PlanKey
from regraft._config.rules import check_placements
from regraft._distributed.axes import Groups
from regraft._distributed.collective_checker import CollectiveFingerprint
from regraft._engine import Conditions, Footprint, Module
from regraft._fx.executors import Kernel, RegionKernels, compilable
from regraft._fx.tangents import Tangents
from regraft._fx.writer import Source
from regraft._ir.terms import Node, values_in
from regraft._planning.excerpts import excerpt_for_others
from regraft._runtime import (
    CommContext,
    Fingerprint,
    HeldResults,
    NodeTimer,
    Precomputation,
    Program,
    RunLog,
    values_to_clear,
)

Sizes = tuple[int, ...]
"""The numbers that a graph's symbols stand for in one call."""

_REMEMBERED_SIZES = 1024
_AT_THE_EDGES = ("param", "input", "grad", "comm.defer", "comm.add_deferred")


class Watch(NamedTuple):
    timer: NodeTimer | None = None
    log: RunLog | None = None


_UNWATCHED = Watch()


class Plan:
    def __init__(
        self,
        plan_key: PlanKey,
        module: Module,
        name: str,
        label: str,
        fired: Mapping[str, int],
        region_kernels: RegionKernels | None,
        outline: Sequence[str] = (),
        held_results: HeldResults | None = None,
    ) -> None:
        """`outline` describes the graph before the rules, if each stage has its own after them.
        Without `held_results`, each run computes the precomputed calls too."""
        self.rewritten, self.fired = module, fired
        self._precomputed: Callable[[list[Any]], list[Any]] = lambda _: []
        precomputed_count = 0
        if held_results and (ahead := Precomputation.of(module, name)):
            self._precomputed = lambda inputs: ahead.fetch(inputs, held_results)
            module, precomputed_count = ahead.rest, sum(len(part.results) for part in ahead.parts)
        self.module = module
        """What runs."""
        nodes = module.nodes(name, () if region_kernels else _AT_THE_EDGES)
        check_placements(nodes)
        marks = list(compilable(nodes)) if region_kernels else []
        with private.real_tensors():
            self._program = Program(module, name, False, compilable=marks)
        self._kernels: Callable[[bool, frozenset[str]], tuple[Kernel | None, ...]] = lambda *_: ()
        if region_kernels:
            self._kernels = functools.cache(functools.partial(region_kernels, nodes, self._program))
        for backward in (False, True):  # a compiler's error belongs to compiling
            self._kernels(backward, frozenset())
        self.inputs = [n for n in nodes if n.op in ("param", "input") and not n.in_backward]
        del self.inputs[len(self.inputs) - precomputed_count :]
        read = module.nodes(name) if precomputed_count else None
        self._weights = _read_weights(self.inputs, read)
        splits = any(Groups.of(node.tags).batch for node in self.inputs if node.op == "param")
        self.routes = any("split_group" in node.tags for node in self.inputs)
        """Whether it has experts that serve other ranks."""
        first = [f"the work on a shared batch{label}"] * splits
        both = [Fingerprint(module, name, backward, label) for backward in (False, True)]
        stage = plan_key.rules().options().get("stage", 0)
        self.fingerprints = [
            CollectiveFingerprint(
                *(f"{phrase} in {direction}" for phrase in first),
                own=CollectiveFingerprint(*outline),
                of_stage=(stage, CollectiveFingerprint(*f.phrases)),
            )
            if any(Groups.of(node.tags).stages for node in self.inputs)
            else CollectiveFingerprint(
                *first, *f.phrases, own=CollectiveFingerprint(*f.on_activations)
            )
            for f, direction in zip(both, ("forward", "backward"), strict=True)
        ]
        self.tangents = [node for node in nodes if node.op == "input" and node.in_backward]
        self._is_fixed = all(each.has_fixed_sizes for each in both)
        self.for_others = [
            functools.cache(functools.partial(excerpt_for_others, module, name, backward, each))
            if not (splits or self.routes)
            else lambda: None
            for backward, each in zip((False, True), both, strict=True)
        ]
        """For each direction, what gives the graph by which other ranks join in."""
        self.saved_count = len(self._program.saved())
        held = {
            node.results[0].name: node.arguments[1] for node in nodes if node.op == "comm.defer"
        }
        self.held = set(held.values())
        """The parameters whose gradients it only adds to this rank's own sums."""
        self.finished = {node.arguments[1] for node in nodes if node.op == "comm.add_deferred"}
        self.gives = [node.arguments[1].name not in held for node in nodes if node.op == "grad"]
        """For each `grad` line, whether it has a gradient for autograd."""
        self._cleared = functools.cache(functools.partial(values_to_clear, module, name))
        self._symbols = self._program.sizes()
        self.is_cautious = plan_key.stats is None and plan_key.effort is None
        self.key, self._name, self.rules = plan_key, name, plan_key.rules()
        self.footprint = functools.lru_cache(_REMEMBERED_SIZES)(
            functools.partial(_footprint, plan_key, module, list(self._symbols))
        )

    def forward(self, inputs: list[Any], comm: CommContext, watch: Watch = _UNWATCHED) -> list[Any]:
        """Empties `inputs`. The weights among them may have any strides."""
        inputs += self._precomputed(inputs)
        for position in self._weights:
            inputs[position] = inputs[position].contiguous()
        regions = self._kernels(False, frozenset())
        return self._program.forward(inputs, comm, watch.timer, regions=regions, log=watch.log)

    def backward(
        self,
        inputs: list[Any],
        comm: CommContext,
        watch: Watch = _UNWATCHED,
        absent: Tangents = frozenset(),
    ) -> list[Any]:
        """What comes from the `absent` tangents alone is set to zero."""
        cleared = self._cleared(absent)
        regions = self._kernels(True, cleared)
        return self._program.backward(inputs, comm, watch.timer, cleared, regions, watch.log)

    def nodes(self) -> list[Node]:
        return self.module.nodes(self._name)

    def conditions(self, sizes: Sizes) -> Conditions:
        return self.key.conditions(self.named(sizes))

    def stand_in(self, backward: bool, comm: CommContext) -> Callable[[], None] | None:
        """What runs only its collectives, if they are the same for every batch and take no sums."""
        is_alike = self._is_fixed and not (backward and self.finished)
        return functools.partial(self._program.stand_in, backward, comm) if is_alike else None

    def sizes(self, inputs: Sequence[Any]) -> Sizes:
        return tuple(
            inputs[position] if dimension is None else inputs[position].shape[dimension]
            for position, dimension in self._symbols.values()
        )

    def named(self, sizes: Sizes) -> dict[str, int]:
        return dict(zip(self._symbols, sizes, strict=True))

    def signatures(self, sizes: Sizes) -> list[str]:
        """What a profile calls each node, or nothing if it is no call."""
        return self.rules.signatures(self.module, self.conditions(sizes))


class Plans:
    """Of one graph."""

    def __init__(
        self,
        source: Source,
        oracle: Callable[..., Any],
        rewrite: Callable[[PlanKey, Mapping[str, int] | None], Plan],
        first: PlanKey,
    ) -> None:
        self.source, self.oracle, self._rewrite = source, oracle, rewrite
        self.first = rewrite(first, None)
        self._made = {first: self.first}
        self.options: Options = ()
        """Those of the present call."""
        self.parameters = {node.arguments[0] for node in self.first.inputs if node.op == "param"}

    def of(self, plan_key: PlanKey, sizes: Sizes) -> Plan:
        """One plan serves all sizes. Only sets that save memory are told those of its first call,
        by which they rank what they can drop."""
        plan_key = dataclasses.replace(plan_key, options=self.options)
        if plan_key not in self._made:
            named = self.first.named(sizes) if plan_key.effort else None
            self._made[plan_key] = self._rewrite(plan_key, named)
        return self._made[plan_key]


def _read_weights(inputs: Sequence[Node], nodes: Sequence[Node] | None) -> list[int]:
    """The positions of the parameters that these nodes read. Without nodes, those of all."""
    read = {value.name for node in nodes or () for value in values_in(node.arguments)}
    return [
        position
        for position, node in enumerate(inputs)
        if node.op == "param" and (nodes is None or node.results[0].name in read)
    ]


def _footprint(plan_key: PlanKey, module: Module, symbols: list[str], sizes: Sizes) -> Footprint:
    conditions = plan_key.conditions(dict(zip(symbols, sizes, strict=True)))
    return plan_key.rules().footprint(module, conditions)
