"""Applies the forward stage's rules to a region of Dynamo's graph, before differentiation.

The region is traced to ATen's operators. Only if a rule fires do those take its place.
"""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from regraft._compat import aot, private
from regraft._config.rules import load_rules
from regraft._engine import Module, Rules
from regraft._fx.deferral import goes_to_caller
from regraft._fx.derivatives import Derivatives
from regraft._fx.emitter import TAGS, emit
from regraft._fx.fake_types import changed_by_autocast
from regraft._fx.nodes import bodies, example, placeholders, set_rule_tags
from regraft._fx.regions import Region
from regraft._fx.step import Names, Step
from regraft._fx.translate import translate
from regraft._support.errors import Unsupported

_ORIGIN = ("nn_module_stack", "stack_trace", "source_fn_stack", "custom")
"""What later stages know of where a node came from."""
_FOR_ONE_CALL = {"attention": "scaled_dot_product_attention", "experts": "grouped_mm"}


def may_match(rules: Rules, graph: GraphModule) -> bool:
    """The stage costs a second trace. So the sets that are applied unasked, when alone, get only
    graphs that have their call."""
    names = set(rules.rules_at("forward"))
    if names != _forward_rules(*_FOR_ONE_CALL):
        return bool(names)
    targets = {str(node.target) for body in bodies(graph) for node in body.graph.nodes}
    return any(call in target for call in _FOR_ONE_CALL.values() for target in targets)


def allows_blocks(rules: Rules) -> bool:
    """The standard sets treat all calls of a block alike, and match nothing across two."""
    standard = _forward_rules(*_FOR_ONE_CALL, "fuse", "chunk", "group_experts")
    return set(rules.rules_at("forward")) <= standard


@functools.cache
def _forward_rules(*sets: str) -> set[str]:
    return set(load_rules(list(sets)).rules_at("forward"))


class TracedRegion:
    def __init__(
        self,
        region: Region,
        name: str,
        names: Names,
        is_standard: Callable[[str], bool],
        may_defer: bool,
    ) -> None:
        self._region, self._inputs, self.kind = region, region.inputs(), region.kind
        self._outputs = region.outputs()
        traced = private.trace_before_autograd(self._excerpt(), list(map(example, self._inputs)))
        self._check(traced)
        for own_input, node in zip(placeholders(traced), self._inputs, strict=True):
            set_rule_tags(own_input, region.tags(node))
        given = dict(
            zip(region.body.graph.find_nodes(op="placeholder"), names.inputs, strict=False)
        )
        own = Names(
            {i: region.parameters[n] for i, n in enumerate(self._inputs) if n in region.parameters},
            names.origins,
            [given[n] if n in given and region.is_outermost else n.name for n in self._inputs],
            names.frozen,
        )
        last = self._to_caller() if may_defer and region.is_outermost else []
        self.step: Step = translate(
            name, own, is_standard, aot.Halves(traced), None, "forward", last
        )
        if self.step.constants:
            raise Unsupported("it holds a large constant")

    def _to_caller(self) -> list[int]:
        own = set(self._region.nodes)
        later = ([user for user in node.users if user not in own] for node in self._outputs)
        return [i for i, users in enumerate(later) if goes_to_caller(self._outputs[i], users)]

    def _excerpt(self) -> GraphModule:
        graph = Graph()
        copies = {node: graph.placeholder(node.name) for node in self._inputs}
        for node in self._region.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in self._outputs])
        return GraphModule(torch.nn.Module(), graph)

    def _check(self, traced: GraphModule) -> None:
        """The engine takes distinct inputs to be distinct storage."""
        if any(isinstance(example(node), list | tuple) for node in self._outputs):
            raise Unsupported("a tuple leaves it")
        calls = (node.target for node in traced.graph.nodes)
        if any(isinstance(op, private.Operator) and private.schema(op).is_mutable for op in calls):
            tensors = [e for node in self._inputs if isinstance(e := example(node), torch.Tensor)]
            if any(itertools.starmap(private.shares_storage, itertools.combinations(tensors, 2))):
                raise Unsupported("it writes in place, and its inputs share storage")

    def derivatives(self, module: Module) -> Derivatives | None:
        """For its graph in the module, unless autograd will not see the region."""
        given = [example(self._inputs[source]) for source in self.step.sources]
        learns = [isinstance(value, torch.Tensor) and value.requires_grad for value in given]
        if not any(learns) or not _is_recorded(self._region):
            return None
        nodes = module.nodes(self.step.name)
        names = (node.results[0].name for node in nodes if node.op in ("param", "input"))
        return Derivatives(set(itertools.compress(names, learns)))

    def replace_with(self, module: Module) -> None:
        body, first = self._region.body, self._region.nodes[0]
        *nodes, returned = module.nodes(self.step.name)
        inputs = [node.results[0] for node in nodes if node.op in ("param", "input")]
        calls = [node for node in nodes if node.op not in ("param", "input")]
        uncast = changed_by_autocast(self.step.types, calls)
        rewritten = emit(calls, inputs, returned.arguments[0], uncast=uncast)
        given = (self._inputs[source] for source in self.step.sources)
        copies = dict(zip(rewritten.graph.find_nodes(op="placeholder"), given, strict=True))
        with body.graph.inserting_before(first):
            results: Any = body.graph.graph_copy(rewritten.graph, copies)
        origin = self._region.nodes[-1]
        for node in reversed(rewritten.graph.nodes):  # a new node belongs with what it leads to
            if node.op in ("call_function", "get_attr"):
                origin = self.step.origins.get(node.meta[TAGS].get("id"), origin)
                copies[node].meta = {key: origin.meta[key] for key in _ORIGIN if key in origin.meta}
                set_rule_tags(copies[node], node.meta[TAGS])
            if node.op == "get_attr":
                copies[node].target = f"regraft_{copies[node].name}"
                setattr(body, copies[node].target, operator.attrgetter(node.target)(rewritten))
        for old, new in zip(self._outputs, results, strict=True):
            _replace(old, new)
        for node in reversed(self._region.nodes):
            body.graph.erase_node(node)
        body.recompile()


def _is_recorded(region: Region) -> bool:
    """Whether gradients are enabled there."""
    node = region.nodes[0]
    while (node := node.prev).op != "root":
        if private.switches_mode(node.target) and node.target is not private.ENTER_AUTOCAST:
            return bool(node.args[0])
    return torch.is_grad_enabled()


def _replace(old: Node, new: Any) -> None:
    """A size may have become a number."""
    if isinstance(new, Node):
        new.meta.setdefault("example_value", example(old))
    for user in list(old.users):
        user.args, user.kwargs = torch.fx.map_arg(
            (user.args, user.kwargs), lambda operand: new if operand is old else operand
        )
