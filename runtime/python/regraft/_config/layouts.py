"""What the layout rules say of a model's parameters, under each effort."""

from typing import Any

import torch

from regraft._compat.literals import from_word
from regraft._config.rule_config import PlanKey
from regraft._distributed.axes import Groups, mesh_of
from regraft._engine import Module, spell
from regraft._fx.writer import Source
from regraft._ir.terms import Word
from regraft._support.errors import Error


class Layout:
    def __init__(self, module: Module, fired: dict[str, int]) -> None:
        self.module, self.fired = module, fired
        nodes = [node for node in module.nodes("layout") if node.op == "param"]
        self._tags = {node.arguments[0]: node.tags for node in nodes}
        self.shapes = {n.arguments[0]: getattr(n.results[0].type, "shape", []) for n in nodes}
        self.placements = {name: tags.get("placement") for name, tags in self._tags.items()}
        self.splits, self.offloaded = self.tagged("split"), self.tagged("offloaded")
        self.state_offloaded = self.tagged("state_offloaded")
        self.dtypes = {name: _dtype(name, word) for name, word in self.tagged("dtype").items()}
        """What forward is handed these parameters in."""
        for name, tags in self._tags.items():
            _check(name, tags, self.shapes[name])
        self.groups = {name: Groups.of(tags) for name, tags in self._tags.items()}
        batches = {groups.batch for groups in self.groups.values()} or {""}
        if len(batches) > 1:
            raise Error("the layout rules must give all parameters one batch_group, or none")
        self.batch_group = batches.pop()
        self.stages = {n: s for n, s in self.tagged("stage").items() if self.groups[n].stages}
        self.experts = self.tagged("split_group").keys()
        self.divided = self.splits.keys() | self.stages.keys()
        """The parameters that are split, or lie on one stage."""

    def tagged(self, tag: str) -> dict[str, Any]:
        """The tag's value for each parameter that has it."""
        return {name: tags[tag] for name, tags in self._tags.items() if tag in tags}


def _dtype(name: str, tag: object) -> torch.dtype:
    if not isinstance(tag, Word) or tag.name not in ("f64", "f32", "bf16", "f16"):
        raise Error(f"the rules tag {name} with the dtype {spell(tag)}, not f64, f32, bf16 or f16")
    return from_word(tag.name)  # type: ignore[no-any-return]


def _check(name: str, tags: Any, shape: list[Any]) -> None:
    placement = tags.get("placement")
    if placement not in (None, "shard", "replicate"):
        raise Error(f'the placement of {name} is "{placement}", not "shard" or "replicate"')
    if placement == "shard" and not shape:
        raise Error(f"the rules shard {name}, which has no rows")
    axes, data = mesh_of(tags), Groups.of(tags).data
    if "split" not in tags:
        return
    if axes is None or data == "all":
        raise Error(f"the rules split {name}, which needs the set tensor_parallel")
    ranks = axes.size(axes.outside(data))
    if tags["split"] not in range(len(shape)) or shape[tags["split"]] % ranks:
        raise Error(
            f"{name} has the shape {shape}, so its dimension {tags['split']} cannot be split "
            f"among {ranks} ranks"
        )


class Layouts:
    def __init__(self, unplaced: Source) -> None:
        self._unplaced = unplaced
        self._known: dict[float | None, Layout] = {}

    def of(self, plan_key: PlanKey) -> Layout:
        if plan_key.effort not in self._known:
            plan_key = PlanKey(plan_key.config, effort=plan_key.effort)
            module = self._unplaced.module(plan_key.rules())
            fired, _ = plan_key.rules().rewrite(module, None, None, plan_key.conditions())
            self._known[plan_key.effort] = Layout(module, fired)
        return self._known[plan_key.effort]
