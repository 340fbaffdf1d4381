"""Differentiates a graph whose repeated blocks are each traced once.

AOTAutograd traces each kind of block alone. In the graph around them it sees a block as one
operator, with another for its backward, and `translate` later puts the traced calls in their place.
The parameters that only one block uses go in as one number, so that depth costs next to nothing.
"""

import copy
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from regraft._compat import aot, private
from regraft._compat.modes import Modes
from regraft._fx.blocks import Site, Unfit, site_of
from regraft._fx.description import Description
from regraft._fx.guards import has_guards
from regraft._fx.nodes import bodies, example, module_of, outputs, placeholders, storage
from regraft._support.errors import Unsupported, first_line

Differentiate = Callable[[GraphModule, Sequence[object]], aot.Halves]
Origin = Callable[[Node], Mapping[str, object]]


@dataclass(eq=False)
class Kind:
    """Of block. Its calls have the same body, operands of the same types, and the same modes."""

    body: GraphModule
    site: Site
    count: int = 0


class Kinds:
    def __init__(self, graph: GraphModule, origin: Origin) -> None:
        self._graph, self._origin = graph, origin
        self._texts: dict[GraphModule, str] = {}
        self._by_key: dict[object, Kind] = {}
        self._by_call: dict[Node, Kind] = {}

    def of(self, call: Node, tags: Callable[[Node], Mapping[str, object]] = lambda _: {}) -> Kind:
        """Gives the call the body of its kind. `tags` are what rules know of an operand."""
        if call not in self._by_call:
            held, *operands = call.all_input_nodes[0], *call.args[1:]
            site, body = site_of(call), getattr(self._graph, str(held.target))
            assert site is not None
            key = self._text(body, site), site.modes, repr([tags(node) for node in operands])  # type: ignore[arg-type]
            if key not in self._by_key:
                self._by_key[key] = Kind(_copied(body), site)
                setattr(self._graph, f"regraft_kind_{len(self._by_key)}", self._by_key[key].body)
            kind = self._by_call[call] = self._by_key[key]
            held.target = f"regraft_kind_{list(self._by_key).index(key) + 1}"
            kind.count += 1
        return self._by_call[call]

    def _text(self, body: GraphModule, site: Site) -> str:
        def origin(node: Node) -> dict[str, object]:
            tags = dict(self._origin(node))
            return tags | {"module": str(tags["module"]).removeprefix(site.traced_path)}

        if body not in self._texts:
            self._texts[body] = Description(body, origin).text
        return self._texts[body]

    def settle(self) -> dict[Node, Kind]:
        """Of all calls."""
        calls = [node for node in self._graph.graph.nodes if site_of(node)]
        found = {call: self.of(call) for call in calls}
        held = {node.target for node in self._graph.graph.find_nodes(op="get_attr")}
        for name in dict(self._graph.named_children()).keys() - held if found else ():
            delattr(self._graph, name)
        return found


def _copied(body: GraphModule) -> GraphModule:
    """With its examples, which a deep copy would copy too."""
    graph = Graph()
    graph.output(graph.graph_copy(body.graph, {}))
    made = module_of(graph, body)
    made.meta = copy.copy(body.meta)
    for name, nested in list(made.named_children()):
        if isinstance(nested, GraphModule):
            setattr(made, name, _copied(nested))
    return made


@dataclass
class Stamp:
    """One call of a block."""

    halves: aot.Halves
    path: str
    traced_path: str
    own: dict[int, int]
    """By position among the block's operands, that among the graph's inputs of each parameter that
    nothing else uses. The operator takes one number for these, after the others."""

    def others(self) -> dict[int, Node]:
        """By position, the block's other operands. It may no longer use some, such as a mask."""
        each = enumerate(placeholders(self.halves.forward))
        return {i: n for i, n in each if i not in self.own and (n.users or _learns(self.halves, i))}


def _learns(halves: aot.Halves, position: int) -> bool:
    return halves.backward is not None and outputs(halves.backward)[position] is not None


@dataclass
class Stamps:
    stamps: list[Stamp] = field(default_factory=list)
    positions: list[int] | None = None
    """Of the inputs that the outer graph takes before those numbers."""


_tracing: list[list[Stamp]] = []

_library = torch.library.Library("regraft", "FRAGMENT")
_library.define(
    "block(int stamp, Tensor[] tensors, SymInt[] sizes) -> Tensor[]",
    tags=(torch.Tag.nondeterministic_seeded,),
)
_library.define("block_backward(int stamp, Tensor saved, Tensor[] tangents) -> Tensor[]")
FORWARD, BACKWARD = torch.ops.regraft.block.default, torch.ops.regraft.block_backward.default


@torch.library.register_fake(FORWARD)
def _forward_fake(stamp: int, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    """The last stands for all that backward takes from forward."""
    halves = _tracing[-1][stamp].halves
    return [*map(_like, outputs(halves.forward)[: halves.output_count]), _number()]


@torch.library.register_fake(BACKWARD)
def _backward_fake(stamp: int, saved: Tensor, tangents: list[Tensor]) -> list[Tensor]:
    return [*map(_like, shared_gradients(_tracing[-1][stamp]).values()), _number()]


def shared_gradients(stamp: Stamp) -> dict[int, Node]:
    """By position, those of the operands that the operator takes."""
    assert stamp.halves.backward is not None
    each = enumerate(outputs(stamp.halves.backward))
    return {i: gradient for i, gradient in each if gradient is not None and i not in stamp.own}


def _like(node: Node) -> Tensor:
    value = node.meta["val"]
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)


def _number() -> Tensor:
    return torch.empty((), dtype=torch.float32, device="cpu")


def _laid_out(tensor: Tensor, node: Node) -> Tensor:
    """As the block was traced to take it."""
    expected, known = node.meta["val"], private.statically_known_true
    each = zip(tensor.shape, tensor.stride(), expected.stride(), strict=True)
    if all(known(size == 1) or known(own == stride) for size, own, stride in each):
        return tensor
    if private.is_known_contiguous(expected):
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.new_empty_strided(tensor.shape, expected.stride()).copy_(tensor)


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, number: int, *operands: Any) -> Any:
        stamp = context.stamp = _tracing[-1][number]
        context.number = number
        context.set_materialize_grads(False)
        pairs = list(zip(operands[:-1], stamp.others().values(), strict=True))
        tensors = [_laid_out(value, node) for value, node in pairs if isinstance(value, Tensor)]
        sizes = [value for value, _ in pairs if not isinstance(value, Tensor)]
        *results, saved = FORWARD(number, [*tensors, operands[-1]], sizes)
        context.save_for_backward(saved)
        others = (r for i, r in enumerate(results) if i not in stamp.halves.differentiable)
        context.mark_non_differentiable(*others)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *given: Tensor | None) -> Any:
        stamp: Stamp = context.stamp
        places = stamp.others()
        tangents = [given[position] for position in stamp.halves.differentiable]
        if all(tangent is None for tangent in tangents):
            return (None,) * (len(places) + 2)
        if stamp.halves.backward is None or any(tangent is None for tangent in tangents):
            raise Unfit("only some of a block's results have gradients")
        taken = aot.tangents_of(stamp.halves.backward)
        fitting = [_laid_out(*pair) for pair in zip(tangents, taken, strict=True)]  # type: ignore[arg-type]
        *shared, own = BACKWARD(context.number, *context.saved_tensors, fitting)
        found = dict(zip(shared_gradients(stamp), shared, strict=True))
        return None, *map(found.get, places), own if context.needs_input_grad[-1] else None


def _call_block(number: int, *operands: Any) -> Any:
    return _Block.apply(number, *operands)


def differentiate_with_stamps(
    graph: GraphModule,
    inputs: Sequence[Any],
    parameters: Collection[int],
    calls: Mapping[Node, Kind],
    differentiate: Differentiate,
) -> tuple[aot.Halves, Stamps]:
    if not calls:
        return differentiate(graph, inputs), Stamps()
    if has_guards(list(bodies(graph))):
        raise Unfit("a device guard is needed")
    try:
        return _differentiate_apart(graph, inputs, parameters, calls, differentiate)
    except private.RestartAnalysis:
        raise
    except (Unsupported, RuntimeError) as error:  # tracing it whole will tell whose fault it is
        raise Unfit(first_line(error)) from error


def _differentiate_apart(
    graph: GraphModule,
    inputs: Sequence[Any],
    parameters: Collection[int],
    calls: Mapping[Node, Kind],
    differentiate: Differentiate,
) -> tuple[aot.Halves, Stamps]:
    given = {node: i for i, node in enumerate(placeholders(graph))}
    weights = {node: inputs[i] for node, i in given.items() if i in parameters}
    traced: dict[Kind, aot.Halves] = {}
    stamps = []
    for call, kind in calls.items():
        operands: Sequence[Any] = call.args[1:]
        if kind not in traced:
            traced[kind] = _differentiate_block(kind, map(weights.get, operands), differentiate)
        alone = (o in weights and len(o.users) == 1 and operands.count(o) == 1 for o in operands)
        own = {i: given[operands[i]] for i, is_alone in enumerate(alone) if is_alone}
        stamps.append(Stamp(traced[kind], site_of(call).path, kind.site.traced_path, own))  # type: ignore[union-attr]
    bundled = {position for stamp in stamps for position in stamp.own.values()}
    positions = [position for position in given.values() if position not in bundled]
    with private.fake_mode():
        learn = (any(inputs[i].requires_grad for i in stamp.own.values()) for stamp in stamps)
        bundles = [_number().requires_grad_(learns) for learns in learn]
    _tracing.append(stamps)
    try:
        outer = _outer_graph(graph, positions, dict(zip(calls, stamps, strict=True)))
        halves = differentiate(outer, [*(inputs[i] for i in positions), *bundles])
    finally:
        _tracing.pop()
    written = [positions[i] for i in halves.epilogue.written]
    taken = {storage(operand) for call in calls for operand in call.args[1:]} - {None}
    if any(storage(node) in taken for node, i in given.items() if i in written):
        raise Unfit("a block takes an input that is written, and its backward would see that")
    halves.epilogue = dataclasses.replace(halves.epilogue, written=written, positions=positions)
    return halves, Stamps(stamps, positions)


def _differentiate_block(kind: Kind, weights: Any, differentiate: Differentiate) -> aot.Halves:
    mode, inputs = private.fake_mode(), []
    for node, weight in zip(placeholders(kind.body), weights, strict=True):
        value = example(node) if weight is None else weight
        made = private.as_fake_of(mode, value)
        if made is not value:
            made.requires_grad_(value.requires_grad)
        inputs.append(made)
    with kind.site.modes.entered():
        if Modes.now() != kind.site.modes:
            raise Unfit("a block is called under settings of its own")
        halves = differentiate(kind.body, inputs)
    if halves.epilogue != aot.Epilogue():
        raise Unfit("a block writes its operands, or returns views")
    return halves


def _outer_graph(
    graph: GraphModule, positions: Sequence[int], stamps: Mapping[Node, Stamp]
) -> GraphModule:
    outer, given = Graph(), placeholders(graph)
    copies = {given[position]: outer.node_copy(given[position]) for position in positions}
    bundles = {call: (i, outer.placeholder(f"bundle_{i}")) for i, call in enumerate(stamps)}
    for node in graph.graph.nodes:
        if node in stamps:
            number, bundle = bundles[node]
            shared = (copies[node.args[1 + position]] for position in stamps[node].others())
            copies[node] = outer.call_function(_call_block, (number, *shared, bundle))
        elif node.op != "placeholder" and not (node.op == "get_attr" and node.next in stamps):
            copies[node] = outer.node_copy(node, copies.__getitem__)
    return module_of(outer, graph)
