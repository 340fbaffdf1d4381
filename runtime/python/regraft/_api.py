"""The package's public functions."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor
from torch.fx import GraphModule
from torch.optim import Optimizer

from regraft._backend.compiler import Compiler
from regraft._backend.entry import Entry
from regraft._backend.recorder import Recorder, leaving_no_trace
from regraft._backend.setup import Setup
from regraft._compat.literals import to_word
from regraft._config.dumps import Dumps, Folder
from regraft._config.layouts import Layouts
from regraft._config.rule_config import PlanKey, RuleConfig
from regraft._config.rule_set import RuleSets, set_names
from regraft._config.rules import ALWAYS_APPLIED, load_rules, parameters_graph, usual_sets
from regraft._distributed.devices import default_device_type, take_own_gpu
from regraft._distributed.mesh_info import MeshInfo, mesh_info_of
from regraft._fx.executors import GraphCompiler, Inductor, RegionCompiler, UsersCompilers
from regraft._model import modules
from regraft._model.offload import step_in_chunks
from regraft._model.sharded import ShardedTensor
from regraft._model.wrappers import check_unwrapped
from regraft._planning.planner import Planner
from regraft._planning.profile import File, profiling, read_profile
from regraft._reporting.report import Report
from regraft._support.errors import Error

M = TypeVar("M", bound=nn.Module)
Opt = TypeVar("Opt", bound=Optimizer)

_EXECUTORS: dict[str, Callable[[], RegionCompiler | None]] = {
    "native": lambda: None,
    "inductor": Inductor,
}


class Loop(Protocol):
    """Duties around the optimizer's step, which another framework's engine used to take."""

    def check_for_own_loop(self, ranks: int) -> None: ...
    def guard_steps(self, model: nn.Module) -> None: ...


def compile(
    model: M,
    rules: RuleSets | None = None,
    mesh: DeviceMesh | None = None,
    options: Mapping[str, object] | None = None,
    executor: str = "native",
    *,
    dump: Folder | None = None,
    profile: File | None = None,
    transport: str = "torch",
    loop: Loop | None = None,
    dynamic: bool = True,
) -> M:
    """Shards the model in place as the rules say, and makes its calls run their rewritten graphs.

    Without `rules`, it takes the standard sets that help on this mesh.
    All ranks must call this alike. The parameters become DTensors that behave as whole tensors, and
    start from rank 0's values. `mesh` defaults to all ranks, or to this process alone where
    there is no process group. `dump` is a folder for each stage's graph before and after its rules.
    `profile` is a file that `regraft.profile` saved. The transport "nccl" calls NCCL itself, and
    not through PyTorch's process group. `loop` is from `regraft.from_deepspeed_config`.
    Without `dynamic`, a size of the batch becomes symbolic only once it has changed.
    """
    _check_arguments(model, executor, transport)
    if mesh is None and dist.is_initialized():
        mesh = init_device_mesh(default_device_type(model), (dist.get_world_size(),))
    mesh_info = MeshInfo(None, default_device_type(model)) if mesh is None else mesh_info_of(mesh)
    if mesh is not None and mesh.device_type == "cuda":
        take_own_gpu(model, mesh, mesh_info.checker)
    if mesh_info.device == "cuda" and (options or {}).get("offload_dir"):
        raise Error("a GPU offloads to pinned host memory, so leave out offload_dir")
    if loop is not None:
        loop.check_for_own_loop(mesh_info.count)
    if rules is None:
        rules, usual = usual_sets(getattr(mesh, "mesh_dim_names", None) or ())
        options = usual | dict(options or {})
    measured = read_profile(mesh_info, profile)
    with mesh_info.checker.telling_of_failure():
        setup = Setup(mesh_info, mesh, Dumps(dump), _EXECUTORS[executor](), dynamic)
        sets, completed = [*ALWAYS_APPLIED, *set_names(rules)], _completed(options or {}, mesh_info)
    setup.start(model, sets, completed, measured, transport)
    if loop is not None:
        loop.guard_steps(model)
    return model


def backend(
    rules: RuleSets = ("simplify",),
    options: Mapping[str, object] | None = None,
    *,
    dump: Folder | None = None,
    fw_compiler: GraphCompiler | None = None,
    bw_compiler: GraphCompiler | None = None,
    inference_compiler: GraphCompiler | None = None,
    partition_fn: Callable[..., Any] | None = None,
) -> Compiler:
    """A backend for `torch.compile` that applies rules which move no parameter.

    The last four are AOTAutograd's. The compilers get the rewritten graphs, and `fw_compiler`
    stands in for the other two. With none of them, the native executor runs the graphs.
    """
    compilers = fw_compiler, bw_compiler, inference_compiler
    if not all(given is None or callable(given) for given in (*compilers, partition_fn)):
        raise Error("regraft.backend's compilers and its partition_fn must be callable")
    config = RuleConfig(["device_guards", *set_names(rules)], options or {})
    if placing := config.given.rules_at("layout"):
        raise Error(f"{', '.join(placing)} would place parameters, which needs regraft.compile")
    if isinstance(config.budget, int):
        raise Error("a memory_budget is for a model's whole step, which needs regraft.compile")
    own = None if all(given is None for given in compilers) else UsersCompilers(*compilers)
    layouts = Layouts(parameters_graph([], None))
    planner = Planner(config, layouts, MeshInfo(None), None)
    return Compiler(planner, Dumps(dump), region_compiler=own, partition=partition_fn)


def named_backend(
    graph: GraphModule,
    inputs: Sequence[object],
    options: Mapping[str, Any] | None = None,
    **settings: object,
) -> Callable[..., Any]:
    """`torch.compile(backend="regraft")`. Its options are `backend`'s arguments and the rules'."""
    given = dict(options or {})
    names = given.keys() & inspect.signature(backend).parameters.keys() - {"options"}
    arguments = {name: given.pop(name) for name in names}
    return backend(options=given, **arguments)(graph, inputs, **settings)


def is_compiled(model: object) -> bool:
    """Whether this very object is one that `regraft.compile` returned."""
    return isinstance(model, nn.Module) and modules.entry_of(model) is not None


def no_sync(model: nn.Module) -> AbstractContextManager[None]:
    """For all but the last step of a gradient accumulation, forward and backward. Gradients that a
    rank holds whole are not reduced, and weights that are held through a step are gathered once."""
    return planner_of(model, "no_sync").accumulation.holding()


def attach(model: nn.Module, optimizer: Opt) -> Opt:
    """Makes `optimizer.step` work through what is offloaded in chunks. Returns the optimizer."""
    planner = planner_of(model, "attach")

    def offloaded() -> set[int]:
        chosen = planner.layout().state_offloaded
        return {id(parameter) for name, parameter in planner.parameters().items() if name in chosen}

    step_in_chunks(optimizer, planner.offload_manager, offloaded)
    return optimizer


def offloads_state(model: nn.Module) -> bool:
    """Whether some budget would make its rules do so."""
    planner = planner_of(model, "attach")
    return bool(planner.layouts.of(PlanKey(planner.config)).state_offloaded)


def profile(model: nn.Module, save: File | None = None) -> AbstractContextManager[None]:
    """Measures the training steps inside it. At its end the ranks agree on one profile, by which
    later steps are planned. The first rank writes it to `save`."""
    planner = planner_of(model, "profile")
    if modules.entry_of(model).backend.region_compiler is not None:
        raise Error("regraft.profile times each node, which only the native executor can")
    return profiling(planner, save)


def planner_of(model: nn.Module, function: str) -> Planner:
    if not is_compiled(model):
        raise Error(f"regraft.{function} takes a model from regraft.compile")
    return modules.entry_of(model).backend.planner  # type: ignore[no-any-return]


def report(compiled: nn.Module | Compiler) -> Report:
    """What has been compiled for a model or by a backend so far, and where its last step has spent
    memory and time. It never communicates."""
    if isinstance(compiled, Compiler):
        return compiled.report()
    if not is_compiled(compiled):
        raise Error("regraft.report takes a model from regraft.compile or a regraft.backend")
    return report(modules.entry_of(compiled).backend)


def capture(model: nn.Module, /, *args: Any, **kwargs: Any) -> str:
    """The text of the graph file for one call of the model. The model is left as it was."""
    if not isinstance(model, nn.Module):
        raise Error(f"regraft.capture takes a torch.nn.Module, not a {type(model).__name__}")
    return capture_stage("step", model, *args, **kwargs)


def capture_stage(stage: str, model: nn.Module, /, *args: Any, **kwargs: Any) -> str:
    """The graph that the rules of one stage are given."""
    if stage == "layout":
        return parameters_graph(model.named_parameters(), None).module(load_rules([])).text()
    recorder = Recorder(model, stage)
    with leaving_no_trace(model), modules.running(model):
        Entry(model, recorder)(model, *args, **kwargs)
    return recorder.text()


def _check_arguments(model: nn.Module, executor: str, transport: str) -> None:
    if not isinstance(model, nn.Module):
        raise Error(f"regraft.compile takes a torch.nn.Module, not a {type(model).__name__}")
    if executor not in _EXECUTORS:
        raise Error(f"there is no executor '{executor}': there are {' and '.join(_EXECUTORS)}")
    if transport not in ("torch", "nccl"):
        raise Error(f"there is no transport '{transport}': there are torch and nccl")
    check_unwrapped(model)
    if any(map(modules.is_adopted, model.modules())):
        raise Error("this model, or a part of it, is already compiled")
    for name, parameter in model.named_parameters():
        if isinstance(parameter, DTensor) and not isinstance(parameter, ShardedTensor):
            raise Error(f"the parameter {name} is already distributed")


def _completed(options: Mapping[str, object], mesh_info: MeshInfo) -> dict[str, object]:
    given = {
        name: to_word(value).name if isinstance(value, torch.dtype) else value
        for name, value in options.items()
    }
    if isinstance(folder := given.get("offload_dir"), str | os.PathLike):
        given["offload_dir"] = os.path.expanduser(folder)
    axes = mesh_info.axes
    from_mesh = {"world": axes.size(), "replicas": axes.size("replicate"), "mesh": axes.option()}
    from_mesh |= {"stage": mesh_info.stage()} if "pp" in axes.names else {}
    for name, value in from_mesh.items():
        if (value or name in given) and str(given.setdefault(name, value)) != str(value):
            raise Error(f"the option {name} must be left out or be the mesh's, {value!r}")
    return given
