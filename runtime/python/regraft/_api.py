"""The package's public functions."""

import itertools
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from regraft import _modules, _placement, _private
from regraft._compiler import Compiler, Report
from regraft._distribute import distribute_model
from regraft._dumps import Dumps, Folder
from regraft._errors import Error
from regraft._recorder import Recorder, leaving_no_trace
from regraft._rules import RuleSets, load_rules, placements, plan_layout, read_layout, set_names

_COMPILATIONS_PER_MODULE = 8


class _Entry:
    """Calls a model through Dynamo and one backend."""

    def __init__(self, model: nn.Module, backend: Callable[..., Any], spread: bool = False) -> None:
        self.backend = backend
        self._spread = spread
        # Each module of a class compiles that class's code anew, as its parameters are its own.
        self._limit = _COMPILATIONS_PER_MODULE * len(list(model.modules()))
        self._call = torch.compile(  # type: ignore[call-overload]
            _own_copy(_modules.call_plainly),
            backend=backend,
            recompile_limit=self._limit,
            isolate_recompiles=True,
        )

    def __call__(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._spread:
            for name, parameter in _modules.stored_parameters(model):
                if not isinstance(parameter, DTensor):
                    raise Error(f"the parameter {name} was added after regraft.compile")
        with _private.dynamo_settings(self._limit):
            return self._call(model, *args, **kwargs)


def _own_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps what it learns on the code object, and one model's shapes are not another's."""
    code = function.__code__.replace(co_name=f"call_{next(_copies)}")
    return types.FunctionType(code, function.__globals__)


_copies = itertools.count()


def compile[M: nn.Module](
    model: M,
    rules: RuleSets = ("zero3",),
    mesh: DeviceMesh | None = None,
    options: Mapping[str, object] | None = None,
    executor: str = "native",
    *,
    dump: Folder | None = None,
) -> M:
    """Shards the model in place as the rules say, and makes its calls run their rewritten graphs.

    All ranks must call this alike. Build the optimizer afterwards: the parameters are new DTensors,
    which start from rank 0's values. `mesh` defaults to all ranks, or to this process alone where
    there is no process group. `dump` is a folder for each stage's graph before and after its rules.
    """
    _check_arguments(model, mesh, executor)
    if mesh is None and dist.is_initialized():
        mesh = init_device_mesh(_device_type(model), (dist.get_world_size(),))
    world = 1 if mesh is None else mesh.size()
    if str((options or {}).get("world", world)) != str(world):
        raise Error(f"the option world must be left out or be the mesh's size, {world}")

    sets = ["device_guards", *set_names(rules)]
    device = None if mesh is None else mesh.device_type
    for extra in ([], ["ddp"]):  # parameters that no rule places must still stay in step
        loaded = load_rules(sets + extra, {**(options or {}), "world": world})
        layout = plan_layout(loaded, model, device)
        placed = placements(layout[0])
        if world == 1 or None not in placed.values():
            break
    dumps = Dumps(dump)
    if dump is not None:
        with dumps.around("layout", unplaced := read_layout(loaded, model, device)):
            loaded.rewrite(unplaced, None, None)
    compiler = Compiler(loaded, dumps, model, layout, _placement.group_name(mesh))
    if mesh is not None:
        distribute_model(model, mesh, placed)
    _modules.adopt(model, _Entry(model, compiler, spread=mesh is not None))
    return model


def backend(
    rules: RuleSets = ("simplify",),
    options: Mapping[str, object] | None = None,
    *,
    dump: Folder | None = None,
) -> Compiler:
    """A backend for `torch.compile` that applies rules which move no parameter."""
    loaded = load_rules(["device_guards", *set_names(rules)], options)
    if placing := loaded.rules_at("layout"):
        raise Error(f"{', '.join(placing)} would place parameters, which needs regraft.compile")
    return Compiler(loaded, Dumps(dump))


def report(compiled: nn.Module | Compiler) -> Report:
    """What has been compiled for a model or by a backend so far."""
    if isinstance(compiled, Compiler):
        return compiled.report()
    entry = _modules.entry_of(compiled) if isinstance(compiled, nn.Module) else None
    if entry is None:
        raise Error("regraft.report takes a model from regraft.compile or a regraft.backend")
    return report(entry.backend)


def capture(model: nn.Module, /, *args: Any, **kwargs: Any) -> str:
    """The text of the graph file for one call of the model. The model is left as it was."""
    if not isinstance(model, nn.Module):
        raise Error(f"regraft.capture takes a torch.nn.Module, not a {type(model).__name__}")
    return capture_stage("step", model, *args, **kwargs)


def capture_stage(stage: str, model: nn.Module, /, *args: Any, **kwargs: Any) -> str:
    """The graph that the rules of one stage are given."""
    if stage == "layout":
        return read_layout(load_rules([]), model, None).text()
    recorder = Recorder(model, stage)
    with leaving_no_trace(model), _modules.running():
        _Entry(model, recorder)(model, *args, **kwargs)
    return recorder.text()


def _check_arguments(model: nn.Module, mesh: DeviceMesh | None, executor: str) -> None:
    if not isinstance(model, nn.Module):
        raise Error(f"regraft.compile takes a torch.nn.Module, not a {type(model).__name__}")
    if executor != "native":
        raise Error(f"there is no executor '{executor}': the only one is 'native'")
    if mesh is not None and mesh.ndim != 1:
        raise Error(f"the mesh has {mesh.ndim} dimensions, and regraft shards over one")
    if any(map(_modules.is_adopted, model.modules())):
        raise Error("this model, or a part of it, is already compiled")
    for name, parameter in model.named_parameters():
        if isinstance(parameter, DTensor):
            raise Error(f"the parameter {name} is already distributed")


def _device_type(model: nn.Module) -> str:
    on_gpu = any(parameter.is_cuda for parameter in model.parameters())
    return "cuda" if on_gpu or dist.get_backend() == "nccl" else "cpu"
