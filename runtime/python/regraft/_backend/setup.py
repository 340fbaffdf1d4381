"""Lays a model out and distributes it: in `regraft.compile`, and again when it has changed."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from regraft._backend.compiler import Compiler
from regraft._backend.entry import Entry
from regraft._checkpoint.export import saving_whole
from regraft._config.dumps import Dumps
from regraft._config.layouts import Layout, Layouts
from regraft._config.rule_config import PlanKey, RuleConfig
from regraft._config.rules import parameters_graph
from regraft._distributed.axes import Groups
from regraft._distributed.collective_checker import CollectiveFingerprint
from regraft._distributed.hardware import device_memory
from regraft._distributed.mesh_info import MeshInfo
from regraft._engine import Profile
from regraft._fx.executors import RegionCompiler
from regraft._model import modules
from regraft._model.distribute import check_aliases, describe_model, distribute_model
from regraft._model.generation import generating_together
from regraft._planning.pipeline import LOSS_ALONE
from regraft._planning.planner import Planner
from regraft._support.errors import Error
from regraft._support.log import log

_END = CollectiveFingerprint("the end of regraft.compile")


@dataclasses.dataclass
class Setup:
    mesh_info: MeshInfo
    mesh: DeviceMesh | None
    dumps: Dumps
    region_compiler: RegionCompiler | None
    is_dynamic: bool
    _meshes: dict[Groups, DeviceMesh] = dataclasses.field(default_factory=dict)
    """Those of the parameters."""

    def start(
        self,
        model: nn.Module,
        sets: Sequence[str],
        options: Mapping[str, object],
        profile: Profile,
        transport: str,
    ) -> None:
        mesh_info, checker = self.mesh_info, self.mesh_info.checker
        with checker.telling_of_failure():
            for extra in ([], ["ddp"]):  # parameters that no rule places must still stay in step
                config = RuleConfig([*sets, *extra], options, profile)
                if LOSS_ALONE in config.given.options():  # a step that breaks it is run again
                    config = config.amended({LOSS_ALONE: True}, profile)
                layouts, layout = self._lay_out(model, config)
                if mesh_info.count == 1 or None not in layout.placements.values():
                    break
            self._check(model, config, layout)
        checker.announce(describe_model(model, layout, again=False))
        checker.announce(CollectiveFingerprint(f"the transport {transport}"))
        self._make_meshes(layout)
        comm = mesh_info.new_nccl_comm() if transport == "nccl" else None
        if self._meshes:
            distribute_model(model, self._meshes, layout, again=False)
        memory = device_memory(mesh_info, model)
        with checker.telling_of_failure():
            if config.budget == "auto":
                config = config.amended({"device_memory": memory}, config.profile)
            planner = Planner(config, layouts, mesh_info, model, comm)
        checker.announce(_END)
        checker.forget_predictions()
        log.info(
            "%s%s: %s on %s; of %d parameters, %d are sharded and %d split",
            type(model).__name__,
            planner.label,
            ", ".join([*sets, *extra]),
            mesh_info.axes.option() or f"{mesh_info.count} rank{'s' * (mesh_info.count > 1)}",
            len(layout.placements),
            list(layout.placements.values()).count("shard"),
            len(layout.splits),
        )
        self._adopt(model, Compiler(planner, self.dumps, model, self.region_compiler))

    def renew(self, model: nn.Module, compiler: Compiler) -> None:
        """After parameters were added, removed or replaced, or got another shape or dtype."""
        planner, checker = compiler.planner, self.mesh_info.checker
        with checker.telling_of_failure():
            _check_adapters(model)
            layouts, layout = self._lay_out(model, planner.config)
            unplaced = [name for name, placement in layout.placements.items() if placement is None]
            if unplaced and self.mesh_info.count > 1:
                raise Error(f"no rule places the new parameter {unplaced[0]}: add the set ddp")
            if self.mesh is not None:
                check_aliases(model, self.mesh, layout)
        checker.announce(describe_model(model, layout, again=True))
        self._make_meshes(layout)
        if self._meshes:
            distribute_model(model, self._meshes, layout, again=True)
        with checker.telling_of_failure():
            planner.follow_layouts(layouts)
        checker.announce(_END)
        checker.forget_predictions()
        self._adopt(model, compiler)

    def start_copy(self, model: nn.Module, original: Compiler) -> None:
        """One rank may do this alone."""
        planner = original.planner
        layouts, _ = self._lay_out(model, planner.config)
        label = f" in a copy of the model{planner.label.removeprefix(' in model')}"
        own = Planner(planner.config, layouts, self.mesh_info, model, planner.comm.sibling(), label)
        self._adopt(model, Compiler(own, Dumps(None), model, self.region_compiler))

    def _lay_out(self, model: nn.Module, config: RuleConfig) -> tuple[Layouts, Layout]:
        layouts = Layouts(parameters_graph(model.named_parameters(), self._device()))
        return layouts, layouts.of(PlanKey(config))

    def _make_meshes(self, layout: Layout) -> None:
        for groups in sorted(set(layout.groups.values()) or {Groups.of({})}):
            if self.mesh is not None and groups not in self._meshes:
                self._meshes[groups] = self.mesh_info.mesh_for_parameters(self.mesh, groups)

    def _device(self) -> str | None:
        return None if self.mesh is None else self.mesh.device_type

    def _check(self, model: nn.Module, config: RuleConfig, layout: Layout) -> None:
        if self.dumps.is_active():
            unplaced = parameters_graph(model.named_parameters(), self._device()).module(
                config.given
            )
            with self.dumps.around("layout", unplaced):
                config.given.rewrite(unplaced, None, None)
        if self.mesh is not None:
            check_aliases(model, self.mesh, layout)
        experts = layout.experts
        if layout.tagged("group").keys() - experts and not layout.splits.keys() - experts:
            warnings.warn(
                "tensor_parallel splits no weight, so each rank does all the work: see that "
                "column_modules and row_modules name modules whose sizes divide",
                stacklevel=4,
            )
        stages = self.mesh_info.axes.size("pp") if "pp" in self.mesh_info.axes.names else 1
        if idle := sorted(set(range(stages)) - {0, *layout.stages.values()}):
            warnings.warn(
                f"no weight is put on the stage {idle[0]} of pp, so it takes no work from the "
                "others: see that pipeline_parallel is among the rules, and any cut by hand",
                stacklevel=4,
            )

    def _adopt(self, model: nn.Module, compiler: Compiler) -> None:
        planner = compiler.planner
        dtypes = planner.layouts.of(PlanKey(planner.config)).dtypes
        modules.adopt(model, Entry(model, compiler, self, self.is_dynamic), dtypes, _overrides)


def _overrides(base: Any) -> dict[str, Any]:
    return saving_whole(base) | generating_together(base)


def _check_adapters(model: nn.Module) -> None:
    """peft takes any DTensor for a part under tensor parallelism, and sizes its adapter by that."""
    for name, module in model.named_modules():
        base = getattr(module, "base_layer", None)
        if not isinstance(base, nn.Linear) or not type(module).__module__.startswith("peft."):
            continue
        sizes = {"in_features": base.in_features, "out_features": base.out_features}
        if any(vars(module).get(key, size) != size for key, size in sizes.items()):
            raise Error(
                f"peft has sized the adapter of {name} for one rank's part of the weight: "
                "call get_peft_model, and add all adapters, before regraft.compile"
            )
