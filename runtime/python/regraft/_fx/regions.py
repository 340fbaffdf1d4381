"""Splits Dynamo's graphs into the regions that the forward stage sees.

A region is a run of plain calls. It ends at whatever ATen's operators would not say: a change of
the gradient mode or of autocast, a device guard, a nested body, a size that the data decides, or
a tensor that gets a gradient hook. So no rule can match across one of those.
"""

import contextlib
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from regraft._compat import private
from regraft._compat.functions import name_of
from regraft._fx.blocks import site_of
from regraft._fx.nodes import example, rule_tags, set_rule_tags
from regraft._fx.stamps import Kind, Kinds

_HOMES = ("_operator", "math", "torch", "torch.functional", "torch.nn.functional")
_AUTOGRAD_METHODS = ("backward", "register_hook", "requires_grad_", "retain_grad", "detach_")
_ASK_FOR_GRADIENTS = ("register_hook", "retain_grad", "grad")
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class Region:
    body: GraphModule
    nodes: list[Node]
    parameters: Mapping[Node, str]
    """The nodes of the body that are parameters, with their names."""
    is_outermost: bool
    written: Collection[int]
    """The storages that the body writes anywhere."""
    kind: Kind | None = None
    """That of the repeated block which it is in."""

    def tags(self, node: Node) -> dict[str, object]:
        """What rules have said of an earlier value, unless a write may have made that untrue."""
        value = example(node)
        lasts = (
            isinstance(value, torch.Tensor)
            and _is_simple(value)
            and private.storage_id(value) not in self.written
        )
        return rule_tags(node) if lasts else {}

    def inputs(self) -> list[Node]:
        own = set(self.nodes)
        operands = (operand for node in self.nodes for operand in node.all_input_nodes)
        return list(dict.fromkeys(operand for operand in operands if operand not in own))

    def outputs(self) -> list[Node]:
        own = set(self.nodes)
        return [node for node in self.nodes if not own.issuperset(node.users)]


def regions(
    body: GraphModule,
    parameters: Mapping[Node, str],
    kinds: Kinds | None = None,
    kind: Kind | None = None,
) -> Iterator[Region]:
    """Autocast is as the graph has it at each region, which the caller may replace meanwhile. The
    outermost graph has `kinds`, and each kind of block is given once."""
    _hoist_sources(body)
    run: dict[Node, None] = {}
    whole = Region(body, [], parameters, kinds is not None, _written_storages(body), kind)
    watched = _watched_storages(body)
    with contextlib.ExitStack() as all_autocasts:
        autocasts: dict[Node, contextlib.ExitStack] = {}
        for node in list(body.graph.nodes):
            if is_plain(node) and all(
                n in run or _is_simple(example(n)) for n in node.all_input_nodes
            ):
                run[node] = None
                if not watched or watched.isdisjoint(_storages([node])):
                    continue
            if not all(isinstance(example(each), _NUMBERS) for each in run):
                yield replace(whole, nodes=list(run))
            run = {}
            if node.target is private.ENTER_AUTOCAST:
                autocasts[node] = all_autocasts.enter_context(contextlib.ExitStack())
                autocasts[node].enter_context(torch.autocast(*node.args))
            elif node.target is private.EXIT_AUTOCAST and node.args[0] in autocasts:
                autocasts[node.args[0]].close()
            elif node.target is torch.ops.higher_order.tag_activation_checkpoint:
                yield from _nested(whole, node.args[0], node.args[1:])
            elif kinds is not None and site_of(node):
                if (own := kinds.of(node, whole.tags)).count == 1:
                    with own.site.modes.entered():
                        yield from _nested(replace(whole, kind=own), node.args[0], node.args[1:])
            elif node.target is torch.ops.higher_order.cond:
                for branch in node.args[1:3]:
                    yield from _nested(whole, branch, node.args[3])


def _nested(outer: Region, attribute: Any, operands: Any) -> Iterator[Region]:
    body = operator.attrgetter(attribute.target)(outer.body)
    parameters = {}
    for own, given in zip(body.graph.find_nodes(op="placeholder"), operands, strict=False):
        set_rule_tags(own, outer.tags(given) if isinstance(given, Node) else {})
        if given in outer.parameters:
            parameters[own] = outer.parameters[given]
    return regions(body, parameters, None, outer.kind)


def _written_storages(body: GraphModule) -> set[int]:
    tensors = _tensors(body.graph.nodes)
    return {private.storage_id(t) for t in tensors if t.is_inference() or private.version(t) > 0}


def _watched_storages(body: GraphModule) -> set[int]:
    """Of the tensors whose gradients are asked for. No rule may lead a gradient past one."""
    calls = (node for node in body.graph.nodes if name_of(node.target) in _ASK_FOR_GRADIENTS)
    return _storages(operand for node in calls for operand in node.all_input_nodes)


def _storages(nodes: Iterable[Node]) -> set[int]:
    return set(map(private.storage_id, _tensors(nodes)))


def _tensors(nodes: Iterable[Node]) -> Iterator[torch.Tensor]:
    examples = private.tree_leaves([example(node) for node in nodes])
    return (e for e in examples if isinstance(e, torch.Tensor) and _is_simple(e))


def _hoist_sources(body: GraphModule) -> None:
    """With dynamic shapes, Dynamo reads a float such as an epsilon from a tensor at its first use.
    That would split a region."""
    inputs = body.graph.find_nodes(op="placeholder")
    for node in list(reversed(body.graph.nodes)):
        reads = node.op == "call_method" and node.target == "item"
        if reads and node.args[0] in inputs and len(node.all_input_nodes[0].users) == 1:
            inputs[-1].append(node)


def is_plain(node: Node) -> bool:
    target: Any = node.target
    if node.meta.get("unbacked_bindings") or node.kwargs.get("requires_grad"):
        return False
    if node.op == "call_method":
        known = target not in (*_AUTOGRAD_METHODS, "item")
    elif target is getattr:
        known = node.args[1] in ("T", "mT", "shape")
    else:
        home = getattr(target, "__module__", None)
        known = private.is_operator(target) or home in (*_HOMES, *private.NATIVE_MODULES)
    results = private.tree_leaves(example(node))
    return known and (target is operator.setitem or all(map(_is_simple, results)))


def _is_simple(value: object) -> bool:
    return isinstance(value, _NUMBERS) or (
        isinstance(value, torch.Tensor) and private.is_fake(value) and value.layout == torch.strided
    )
