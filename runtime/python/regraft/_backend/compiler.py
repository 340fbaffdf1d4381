"""The backend that Dynamo calls: from one FX graph to a function that runs the rewritten step."""

import functools
import re
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from regraft._backend.boundary import Boundary
from regraft._backend.capture_stage import apply_capture_rules
from regraft._backend.compiled_graph import CompiledGraph
from regraft._backend.compiles import Compiles
from regraft._backend.executable import Executable
from regraft._backend.forward_stage import TracedRegion, allows_blocks, may_match
from regraft._backend.graph_cache import CacheEntry
from regraft._backend.logical import check_inputs, make_logical
from regraft._backend.rerun import PlainGraph
from regraft._backend.uncompiled import at_compiled_code
from regraft._compat import aot, private
from regraft._config.dumps import Dumps
from regraft._config.rule_config import PlanKey
from regraft._engine import Module, Rules
from regraft._fx.deferral import defer_results
from regraft._fx.executors import RegionCompiler, RegionKernels
from regraft._fx.fake_types import infer_types
from regraft._fx.guards import noting_devices
from regraft._fx.nodes import bodies, placeholders
from regraft._fx.origins import Origins
from regraft._fx.regions import regions
from regraft._fx.replays import partition_with_draws, save_copies
from regraft._fx.stamps import Kinds, differentiate_with_stamps
from regraft._fx.step import Names, Step
from regraft._fx.translate import translate
from regraft._fx.writer import Source
from regraft._fx.writes import unwrap_writes
from regraft._model.modules import stored_parameters
from regraft._planning.plan import Plan, Plans
from regraft._planning.planner import Planner
from regraft._reporting.report import Report
from regraft._support.errors import Error, Unsupported
from regraft._support.log import log
from regraft._support.store import Store
from regraft._tracing.dynamo import is_whole_call, retry_if_sized_by_data


class Tracer:
    """Takes Dynamo's graphs as far as their step graphs. Subclasses say what happens then."""

    def __init__(self, rules: Rules, dumps: Dumps, model: nn.Module | None) -> None:
        self._rules = rules
        self._dumps = dumps
        self._model = weakref.ref(model) if model is not None else lambda: None
        self._fired: Counter[str] = Counter()
        self._steps = self._region_count = 0
        self._partition: aot.Partition = aot.default_partition

    def _trace(self, graph: GraphModule, inputs: Sequence[object], names: Names) -> Step:
        """Edits `graph`. Raises `Unsupported` for one that regraft cannot express."""
        logical = self._prepare(graph, inputs, names)
        kinds = Kinds(graph, names.origins)
        traced = self._regions(graph, names, kinds) if may_match(self._rules, graph) else ()
        firings = [(region.kind, self._rewrite_forward(region)) for region in traced]
        recipes = defer_results(graph) if is_whole_call() else []
        calls, name = kinds.settle(), f"step{self._steps or ''}"

        def differentiate() -> Step:
            halves, stamps = differentiate_with_stamps(
                graph, logical, names.parameters, calls, self._differentiate
            )
            return translate(name, names, self._rules.is_standard, halves, stamps)

        step = self._remembered(name, graph, names, differentiate)
        for kind, fired in firings:
            self._fired.update({rule: n * (kind.count if kind else 1) for rule, n in fired.items()})
        self._steps += 1
        step.recipes = recipes
        return step

    def _remembered(
        self, name: str, graph: GraphModule, names: Names, differentiate: Callable[[], Step]
    ) -> Step:
        return differentiate()

    def _differentiate(self, graph: GraphModule, inputs: Sequence[object]) -> aot.Halves:
        with noting_devices(list(bodies(graph))):
            partition = functools.partial(partition_with_draws, self._partition)
            halves = aot.differentiate(graph, inputs, partition)
        if halves.backward is not None:
            save_copies(halves, halves.backward)
        for half in filter(None, (halves.forward, halves.backward)):
            unwrap_writes(half)
        return halves

    def _bound(self, graph: GraphModule, inputs: Sequence[object]) -> tuple[Names, Boundary]:
        """Leaves in the graph only what can be compiled."""
        names = self._names(graph, inputs)
        check_inputs(graph, inputs, names.parameters)
        return names, Boundary(graph)

    def _prepare(self, graph: GraphModule, inputs: Sequence[object], names: Names) -> list[object]:
        """Takes the graph through the capture stage. Gives the inputs to trace it with."""
        apply_capture_rules(graph, self._rewrite_capture)
        return make_logical(graph, inputs, names.parameters)

    def _names(self, graph: GraphModule, inputs: Sequence[object]) -> Names:
        model = nn.Module() if (own := self._model()) is None else own
        positions = {id(value): position for position, value in enumerate(inputs)}
        used = [(name, p) for name, p in stored_parameters(model) if id(p) in positions]
        buffers = {id(buffer): name for name, buffer in model.named_buffers()}
        return Names(
            parameters={positions[id(parameter)]: name for name, parameter in used},
            origins=Origins({id(module): name for name, module in model.named_modules()}),
            inputs=[
                buffers.get(id(value)) or _input_name(str(node.target), value)
                for node, value in zip(placeholders(graph), inputs, strict=True)
            ],
            frozen={name for name, parameter in used if not parameter.requires_grad},
            lasting={
                position
                for position, node in enumerate(placeholders(graph))
                if _lasts(str(node.target), inputs[position], buffers)
            },
        )

    def _regions(self, graph: GraphModule, names: Names, kinds: Kinds) -> Iterator[TracedRegion]:
        inputs = placeholders(graph)
        parameters = {inputs[i]: name for i, name in names.parameters.items()}
        for region in regions(graph, parameters, kinds):
            name = f"forward{self._region_count or ''}"
            try:
                traced = TracedRegion(region, name, names, self._rules.is_standard, is_whole_call())
            except Unsupported as reason:
                note = at_compiled_code(str(reason))
                warnings.warn(f"the forward stage passes over part of {note}", stacklevel=1)
                continue
            self._region_count += 1
            yield traced

    def _rewrite_forward(self, region: TracedRegion) -> dict[str, int]:
        step = region.step
        module = step.source.module(self._rules)
        oracle = functools.partial(infer_types, step.types)
        with self._dumps.around("forward", module):
            outcome = self._rules.rewrite(
                module, self._layout(), oracle, derivatives=region.derivatives(module)
            )
            fired = _warn_of_refusals(*outcome)
        if any(fired.values()):
            region.replace_with(module)
        return fired

    def _rewrite_capture(self, source: Source) -> tuple[Module, Module]:
        before, after = source.module(self._rules), source.module(self._rules)
        with self._dumps.around("capture", after):
            self._fired.update(_warn_of_refusals(*self._rules.rewrite(after, self._layout(), None)))
        return before, after

    def _layout(self) -> Module | None:
        """The model's. Without one, layout rules see only the parameters that a graph uses."""
        return None


class Compiler(Tracer):
    """A backend for `torch.compile`."""

    def __init__(
        self,
        planner: Planner,
        dumps: Dumps,
        model: nn.Module | None = None,
        region_compiler: RegionCompiler | None = None,
        partition: Callable[..., Any] | None = None,
    ) -> None:
        """Without `region_compiler`, the native executor runs all nodes itself."""
        super().__init__(planner.config.given, dumps, model)
        self.region_compiler = region_compiler
        if partition is not None:
            self._partition = partition
        self.__name__ = "regraft"
        self.planner = planner
        self.has_blocks = allows_blocks(planner.config.given)
        self._is_cached = False
        self._executables: list[Executable] = []
        self._uncompiled: dict[str, None] = {}
        self.note_uncompiled = functools.partial(_note_once, self._uncompiled)
        self.compiles = Compiles(planner.claim_progress, self.note_uncompiled)

    def _layout(self) -> Module | None:
        return self.planner.layouts.of(self.planner.baseline_plan_key()).module

    def __call__(
        self, graph: GraphModule, inputs: Sequence[object], **settings: object
    ) -> Callable[..., Any]:
        if settings:
            raise Error(
                f"this backend takes no {' or '.join(settings)} from torch.compile: "
                "give the rules and their options to regraft.backend"
            )
        try:
            with self.compiles.graph() as account:
                compiled = self._compile(graph, inputs)
                account.cached = self._is_cached
        except Unsupported as reason:
            retry_if_sized_by_data(graph)
            is_news = not any(note.endswith(str(reason)) for note in self._uncompiled)
            self.note_uncompiled(note := at_compiled_code(str(reason)))
            if is_news:  # and not only its caller's or its callee's turn
                warnings.warn(f"regraft leaves a function uncompiled: {note}", stacklevel=1)
            # Dynamo then runs this function uncompiled, and tries the functions that it calls.
            raise private.SkipFrame(str(reason)) from None
        return compiled

    def _compile(self, graph: GraphModule, inputs: Sequence[object]) -> CompiledGraph:
        names, boundary = self._bound(graph, inputs)
        place, note = at_compiled_code(""), self.note_uncompiled
        plain = PlainGraph(graph, lambda cause: note(place + cause))
        self.compiles.note_stage("tracing forward")
        step = self._trace(graph, inputs, names)
        plain.written = step.epilogue.written
        self.compiles.note_stage("applying the rules")
        self._executables.append(made := Executable(step, self.planner, self._plans(step)))
        return CompiledGraph(
            made, step.epilogue, step.recipes, plain, boundary, list(names.parameters)
        )

    def _remembered(
        self, name: str, graph: GraphModule, names: Names, differentiate: Callable[[], Step]
    ) -> Step:
        """Unless the user's own function parts forward from backward."""
        is_usual = self._partition is aot.default_partition
        store = Store.from_environment("graphs") if is_usual else None
        entry = None if store is None else CacheEntry(store, name, graph, names)
        step = None if entry is None else entry.load(self._rules)
        self._is_cached = step is not None
        if step is None:
            self.compiles.note_stage("tracing backward")
            step = differentiate()
            step.source.condense(self._rules)
            if entry is not None:
                entry.save(step)
        return step

    def report(self) -> Report:
        plans = [executable.plan for executable in self._executables]
        fired = sum((Counter(plan.fired) for plan in plans), self._fired)
        fired += Counter(self.planner.layout().fired)
        graphs = [plan.rewritten.text() for plan in plans]
        told = Report(graphs, dict(fired), list(self._uncompiled), list(self.compiles.done))
        told.describe(self.planner, self.planner.log.latest())
        return told

    def _plans(self, step: Step) -> Plans:
        source, name, types, traced_in = step.source, step.name, step.types, private.fake_mode()
        dumps, layouts, label = self._dumps, self.planner.layouts, self.planner.label
        held = self.planner.held_results
        planning, other = self.compiles.planning, self.region_compiler
        kernels = RegionKernels(other, types, traced_in, self.compiles.graph) if other else None
        has_stages = bool(self.planner.layout().stages)

        def oracle(op: str, arguments: list[Any]) -> Sequence[object] | str | None:
            with traced_in:  # a later plan is made when tracing is long over
                return infer_types(types, op, arguments)

        def rewrite(plan_key: PlanKey, sizes: Mapping[str, int] | None) -> Plan:
            module = source.module(plan_key.rules())
            layout = layouts.of(plan_key).module
            outline = [node.op for node in module.nodes(name)] if has_stages else []
            with dumps.around("step", module), planning():
                outcome = plan_key.rules().rewrite(
                    module, layout, oracle, plan_key.conditions(sizes)
                )
            log.info("planned %s%s %s: %s", name, label, plan_key, outcome[0])
            fired = _warn_of_refusals(*outcome)
            return Plan(plan_key, module, name, label, fired, kernels, outline, held)

        return Plans(source, oracle, rewrite, self.planner.baseline_plan_key())


def _note_once(notes: dict[str, None], note: str) -> None:
    if note not in notes:
        log.info("not compiled: %s", note)
    notes[note] = None


def _warn_of_refusals(fired: dict[str, int], refusals: list[str]) -> dict[str, int]:
    for refusal in refusals:
        warnings.warn(refusal, stacklevel=1)
    return fired


def _lasts(source: str, value: object, buffers: Collection[int]) -> bool:
    """Without a model, as under `regraft.backend`, only its class or the way to it tells."""
    if not isinstance(value, torch.Tensor) or (value.requires_grad and torch.is_grad_enabled()):
        return False
    return id(value) in buffers or isinstance(value, nn.Parameter) or "_buffers_" in source


def _input_name(source: str, value: object) -> str:
    """Dynamo names an input after the way to it, as in `L_kwargs_labels_`."""
    if not isinstance(value, torch.Tensor):
        return "size"
    name = re.sub(r"^[LG]_(kwargs_)?|_(modules|parameters|buffers)(?=_)", "", source)
    return re.sub(r"^args_", "input_", name)
