"""What has been compiled for a model, and where its step spends memory and time."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from regraft._compat import private
from regraft._distributed.placement import local_part
from regraft._ir.terms import TensorType, values_in
from regraft._model.optimizers import all_optimizers
from regraft._planning.planner import Planner
from regraft._planning.step_log import LoggedStep, own_bytes
from regraft._reporting import page, text
from regraft._reporting.advice import advise
from regraft._reporting.course import Courses, Graph
from regraft._reporting.figures import AGAIN, KEPT, WHOLE, Figures
from regraft._runtime import is_offloaded
from regraft._support.files import write_atomically


@dataclass
class Report(Figures):
    """Dynamo compiles a graph the first time that it runs. The step is this rank's last."""

    advice: list[str] = field(default_factory=list)
    """What to try next."""

    def __str__(self) -> str:
        return text.screen(self, self.advice)

    def save(self, file: str | os.PathLike[str]) -> None:
        """Writes a web page, with the memory curve and the timeline, that needs no other file."""
        write_atomically(Path(file), page.page(self, self.advice).encode(errors="replace"))

    def describe(self, planner: Planner, step: LoggedStep) -> None:
        """It never communicates."""
        config, parameters, info = planner.config, planner.parameters(), planner.mesh_info
        self.model, self.sets, self.device = planner.model_name(), config.chosen_sets(), info.device
        self.ranks, self.mesh = info.count, info.axes.option()
        self.budget, self.budget_bytes = config.budget, config.budget_bytes()
        self.precomputed_bytes = planner.held_results.bytes()
        graphs: Iterable[Graph] = ()
        if step.runs and parameters:
            with step.lock:
                courses = Courses(step, planner.resident_bytes())
                graphs = courses.graphs.values()
                self.is_cautious = config.budget != "min" and step.runs[0].plan.is_cautious
                self.planned = courses.planned()
                self.measured = courses.measured(_resident(list(parameters.values())))
            self.step_seconds, self.outside_seconds = planner.log.usual_seconds() or (None, None)
        self.weights = _fates(planner, graphs)
        for node in (node for graph in graphs for node in graph.nodes):
            if node.op == "comm.offload" or node.tags.get("recomputed"):
                way = "offloaded" if node.op == "comm.offload" else "recomputed"
                self.activations[way] = self.activations.get(way, 0) + 1
            if node.op in ("aten.mm", "aten.addmm") and isinstance(
                type := node.results[0].type, TensorType
            ):
                self.dtype = type.dtype
        if info.device == "cuda":
            self.allocator_peak_bytes = torch.cuda.max_memory_allocated()
        self.advice = advise(self, step.has_backward())


def _resident(parameters: list[torch.Tensor]) -> int:
    own, tensors = set(map(id, parameters)), list(parameters)
    for optimizer in all_optimizers():
        states = (s for p, s in vars(optimizer).get("state", {}).items() if id(p) in own)
        tensors += [t for t in private.tree_leaves([*states]) if isinstance(t, torch.Tensor)]
    present = {id(tensor): tensor for tensor in tensors if not is_offloaded(local_part(tensor))}
    return sum(map(own_bytes, present.values()))


def _fates(planner: Planner, graphs: Iterable[Graph]) -> dict[str, list[str]]:
    gathered: dict[str | None, str] = {}
    for graph in graphs:
        for node in graph.nodes:
            if node.op.startswith("comm.all_gather"):
                for name in (graph.weight_of.get(v.name) for v in values_in(node.arguments)):
                    gathered[name] = AGAIN if node.in_backward else gathered.get(name, KEPT)
    layout, fates = planner.layout(), dict[str, list[str]]()
    others = {"split": layout.splits, "offloaded": layout.offloaded}
    others["state offloaded"] = layout.state_offloaded
    stage = planner.mesh_info.stage()
    for name, placement in layout.placements.items():
        if layout.stages.get(name, stage) != stage:
            fates.setdefault("on another stage", []).append(name)
            continue
        own = [fate for fate, names in others.items() if name in names]
        if placement == "shard":
            own.append(gathered.get(name, "gathered outside the graphs" if gathered else "sharded"))
        elif name not in layout.splits:
            own.append(WHOLE)
        for fate in own:
            fates.setdefault(fate, []).append(name)
    return fates
