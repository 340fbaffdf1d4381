"""Makes, shares and stores profiles. docs/planning.md describes the file."""

import contextlib
import json
import os
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch

from regraft._distributed.hardware import measure_hardware
from regraft._distributed.mesh_info import MeshInfo
from regraft._engine import Profile
from regraft._planning.planner import Planner
from regraft._planning.step_timer import StepTimer
from regraft._support.errors import Error
from regraft._support.files import read_input, write_atomically

File = str | os.PathLike[str]


def read_profile(mesh_info: MeshInfo, file: File | None) -> Profile:
    """The first rank's file, so that all plan with the same figures."""
    found = mesh_info.checker.on_first(
        "the start of regraft.compile",
        lambda: None if file is None else read_input(os.path.abspath(file)),
    )
    return Profile() if found is None else Profile(*found)


@contextlib.contextmanager
def profiling(planner: Planner, save: File | None) -> Iterator[None]:
    if planner.step_timer is not None:
        raise Error("this model is already being profiled")
    step_timer = planner.step_timer = StepTimer(planner.mesh_info.device)
    try:
        yield
    finally:
        planner.step_timer = None
    step_timer.next_step()
    text = _agree(planner, step_timer).encode()
    planner.adopt(planner.config.amended({}, Profile("<profile>", text)))
    planner.mesh_info.checker.on_first(
        "the saving of a profile",
        lambda: None if save is None else write_atomically(Path(save), text),
    )


def _agree(planner: Planner, step_timer: StepTimer) -> str:
    outside = step_timer.outside_seconds()
    if outside is None:
        raise Error("regraft.profile measures training steps, and none ran inside it")
    dtypes = [p.dtype for p in planner.parameters().values() if p.is_floating_point()]
    dtype = statistics.mode([d for d in dtypes if d.itemsize > 1] or [torch.float32])
    own = measure_hardware(planner.mesh_info, dtype), step_timer.operator_seconds(), outside
    hardware, operators, outsides = zip(
        *planner.mesh_info.checker.collect("the agreement on a profile", own), strict=True
    )
    profile = {
        "regraft_profile": 1,
        "hardware": _means(hardware),
        "outside_seconds": _rounded(max(outsides)),
        "operators": _means(operators),
    }
    return json.dumps(profile, indent=1, ensure_ascii=False) + "\n"


def _means(tables: Iterable[Mapping[str, float]]) -> dict[str, float]:
    figures = defaultdict(list)
    for table in tables:
        for name, figure in table.items():
            figures[name].append(figure)
    return {name: _rounded(statistics.fmean(figures[name])) for name in sorted(figures)}


def _rounded(figure: float) -> float:
    return float(f"{figure:.4g}")
