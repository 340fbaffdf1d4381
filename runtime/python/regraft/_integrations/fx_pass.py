"""A rule set as a pass over PyTorch's own graphs."""

import contextlib
import dataclasses
import functools
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.overrides import TorchFunctionMode

from regraft._compat import private
from regraft._compat.functions import name_of
from regraft._config.rule_set import RuleSet, RuleSets, engine_of, fingerprint
from regraft._fx.derivatives import Derivatives
from regraft._fx.fake_types import changed_by_autocast, infer_types
from regraft._fx.pass_exporter import PassExporter, check_editable
from regraft._fx.pass_importer import NAME, PassImporter, Weights, first_untraced, read, traced
from regraft._fx.precomputed import PrecomputedOperator, hold_results
from regraft._ir import terms
from regraft._runtime import Precomputation
from regraft._support.errors import Error

Target = TypeVar("Target", Graph, GraphModule, ExportedProgram)

_standard_rules = functools.cache(RuleSet)
OPERATOR = PrecomputedOperator(lambda text: engine_of(_standard_rules()).read("recipe", text))


class FxPass(private.CustomGraphPass):
    """Rewrites a `GraphModule` or an `ExportedProgram`, and serves as a custom pass of Inductor."""

    def __init__(
        self, rules: RuleSet | RuleSets, options: Mapping[str, object] | None = None
    ) -> None:
        if isinstance(rules, RuleSet) and options is not None:
            raise Error("a RuleSet already has its options")
        self._rules = rules if isinstance(rules, RuleSet) else RuleSet(rules, options)
        for warning in () if self._rules is rules else self._rules.warnings:
            warnings.warn(warning.text, stacklevel=2)
        self.fired: Counter[str] = Counter()
        """How often each rule has fired, in all calls."""

    def __call__(  # type: ignore[override]
        self, target: Target, example_inputs: Sequence[object] | None = None
    ) -> Target:
        """Edits the target in place and returns it. A module that is not made of ATen operators is
        exported with the example inputs first, and then the result is another module."""
        if isinstance(target, ExportedProgram):
            self._rewrite_program(target)
        elif isinstance(target, Graph):
            self._rewrite(target, Weights())
        elif not isinstance(target, GraphModule):
            raise Error(f"an FX pass takes a GraphModule or an ExportedProgram, not {type(target)}")
        elif example_inputs is not None and first_untraced(target.graph):
            return self(_exported(target, example_inputs)).module()
        else:
            self._rewrite_module(target, _weights_of(target))
        return target

    def uuid(self) -> bytes | None:
        """The key for Inductor's cache."""
        return fingerprint(self._rules)

    def __deepcopy__(self, memo: object) -> "FxPass":
        """Inductor copies its settings."""
        return self

    def _rewrite_program(self, program: ExportedProgram) -> None:
        if any(entry.signature and entry.fqn for entry in program.module_call_graph):
            raise Error("rules cannot keep the signatures that this program preserves")
        signature = program.graph_signature
        buffers = {*signature.inputs_to_buffers, *signature.inputs_to_lifted_tensor_constants}
        self._rewrite_module(program.graph_module, Weights(signature.inputs_to_parameters, buffers))
        returned: Any = program.graph.output_node().args[0]
        for spec, node in zip(signature.output_specs, returned, strict=True):
            if isinstance(node, Node):
                spec.arg = dataclasses.replace(spec.arg, name=node.name)

    def _rewrite_module(self, module: GraphModule, weights: Weights) -> None:
        attributes = module.graph.find_nodes(op="get_attr")
        bodies = [(traced(node), _autocast_around(node)) for node in attributes]
        if self._rewrite(module.graph, weights):
            module.recompile()
        for body, autocast in bodies:
            if isinstance(body, GraphModule) and not first_untraced(body.graph):
                with autocast:
                    self._rewrite_module(body, Weights())

    def _rewrite(self, graph: Graph, weights: Weights) -> bool:
        if node := first_untraced(graph):
            raise Error(
                f"rules need ATen operators with known types, which `{node.format_node()}` is not: "
                "give the pass example inputs, or export the module first"
            )
        engine = engine_of(self._rules)
        importer, before = read(graph, weights, engine)
        mode = private.fake_mode_of([traced(node) for node in importer.nodes])
        with mode:
            oracle = functools.partial(infer_types, importer.types)
            after, fired, notes = engine.rewritten(before, oracle, None, _derivatives(importer))
        for note in notes:
            warnings.warn(note.text, stacklevel=1)
        if fired:
            old, new = before.nodes(NAME), after.nodes(NAME)
            check_editable(old, new)
            with mode:
                cast = changed_by_autocast(importer.types, _new_calls(old, new))
            if cast:
                warnings.warn(
                    f"a graph stays as it was: rules have put {cast[0].op} into it, "
                    "and autocast would run that in another dtype",
                    stacklevel=1,
                )
                return False
            (exporter := PassExporter(graph, importer, old, mode)).follow(new)
            if ahead := Precomputation.of(after, NAME):
                inputs = [node.results[0].name for node in new if node.op in ("param", "input")]
                hold_results(graph, ahead, exporter.values, inputs)
            self.fired.update(fired)
        return bool(fired)


def _weights_of(module: nn.Module) -> Weights:
    parameters = {name: name for name, _ in nn.Module.named_parameters(module)}
    return Weights(parameters, {name for name, _ in module.named_buffers()})


def _autocast_around(body: Node) -> contextlib.AbstractContextManager[object]:
    for user in body.users:
        if name_of(user.target) == "wrap_with_autocast":
            settings: Any = user.args[:4]
            return torch.autocast(*settings)
    return contextlib.nullcontext()


def _new_calls(old: Sequence[terms.Node], new: Sequence[terms.Node]) -> list[terms.Node]:
    kept = {(node.op, node.tags.get("id")) for node in old}
    return [node for node in new if (node.op, node.tags.get("id")) not in kept]


def _derivatives(importer: PassImporter) -> Derivatives | None:
    """Under `no_grad` the graph is for inference, or has been differentiated."""
    sources = (node for node in importer.nodes if node.op in ("placeholder", "get_attr"))
    learned = (node for node in sources if getattr(traced(node), "requires_grad", False))
    names = {importer.values[node].name for node in learned}
    return Derivatives(names) if names and torch.is_grad_enabled() else None


def _exported(module: GraphModule, inputs: Sequence[object]) -> ExportedProgram:
    if isinstance(inputs, torch.Tensor):
        raise Error("the example inputs are a list, even of one tensor")
    with _CustomFunctions() as functions:
        program = torch.export.export(module, tuple(inputs))
    if functions.found and torch.is_grad_enabled():
        raise Error(
            "this module calls a custom autograd Function, whose backward an export would lose: "
            "make it an operator with torch.library, or for inference call the pass under no_grad"
        )
    return program


class _CustomFunctions(TorchFunctionMode):
    found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.found |= private.in_custom_function()
        return func(*args, **(kwargs or {}))
