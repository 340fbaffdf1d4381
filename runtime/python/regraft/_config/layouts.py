"""What the layout rules say of a model's parameters, under each effort."""

from typing import Any

import torch

from regraft._compat.literals import from_word
from regraft._config.rule_config import PlanKey
from regraft._engine import Module
from regraft._ir.terms import Word, spell
from regraft._support.errors import Error


class Layout:
    def __init__(self, module: Module, fired: dict[str, int]) -> None:
        self.module, self.fired = module, fired
        nodes = [node for node in module.nodes("layout") if node.op == "param"]
        self._tags = {node.arguments[0]: node.tags for node in nodes}
        self.placements = {name: tags.get("placement") for name, tags in self._tags.items()}
        self.splits, self.offloaded = self.tagged("split"), self.tagged("offloaded")
        self.state_offloaded = self.tagged("state_offloaded")
        self.dtypes = {name: _dtype(name, word) for name, word in self.tagged("dtype").items()}
        """What forward is handed these parameters in."""
        for node in nodes:
            _check(node.arguments[0], node.tags, getattr(node.results[0].type, "shape", []))
        if self.tagged("group") and len(self.tagged("group")) < len(nodes):
            raise Error("the layout rules must give all parameters one group, or none")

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
    if "split" in tags and ("mesh" not in tags or tags.get("group") != "data"):
        raise Error(f"the rules split {name}, which needs the set tensor_parallel")
    if "split" in tags and (
        tags["split"] not in range(len(shape)) or shape[tags["split"]] % tags["mesh"][1]
    ):
        raise Error(
            f"{name} has the shape {shape}, so its dimension {tags['split']} cannot be split "
            f"among {tags['mesh'][1]} ranks"
        )


class Layouts:
    def __init__(self, unplaced: str) -> None:
        self._unplaced = unplaced
        self._known: dict[float | None, Layout] = {}

    def of(self, plan_key: PlanKey) -> Layout:
        if plan_key.effort not in self._known:
            plan_key = PlanKey(plan_key.config, effort=plan_key.effort)
            module = plan_key.rules().read("<parameters>", self._unplaced)
            fired, _ = plan_key.rules().rewrite(module, None, None, plan_key.conditions())
            self._known[plan_key.effort] = Layout(module, fired)
        return self._known[plan_key.effort]
