"""Runs a graph again, uncompiled, when backward needs more than the compiled backward can give.

That is a backward of a backward, and the whole gradient of an output that other outputs are
computed from, as a hook, `retain_grad` or `torch.autograd.grad` may ask for. In autograd's graph,

    inputs -> the step's node -> _Outputs -> _Output of h -> _Inflow to h -> _Output of y

and `_Outputs` also has an edge to each input. Usually the three only pass on what they are given.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from regraft._compat import private
from regraft._distributed.placement import label, stamp
from regraft._distributed.random_states import RandomStates
from regraft._fx.nodes import bodies, example, outputs, placeholders, storage
from regraft._model.sharded import ShardedTensor
from regraft._runtime import watch_gradient
from regraft._support.errors import Error


class PlainGraph:
    """Dynamo's graph, before regraft has changed what it computes."""

    def __init__(self, graph: GraphModule, note: Callable[[str], None]) -> None:
        self.note = note
        self.written: Collection[int] = ()
        """The positions of the inputs that it writes."""
        self.upstream = _upstream_outputs(graph)
        self.has_custom_backward = any(map(private.calls_custom_function, bodies(graph)))
        examples = [example(node) for node in placeholders(graph)]
        devices = {tensor.device for tensor in examples if isinstance(tensor, torch.Tensor)}
        self.gpus = [device for device in devices if device.type == "cuda"]
        self._grad_mode = torch.is_grad_enabled()
        self._autocasts = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", *(gpu.type for gpu in self.gpus)}
        ]
        self._graph = copy.deepcopy(graph)
        for node in (node for body in bodies(self._graph) for node in body.graph.nodes):
            node.meta.pop("example_value", None)

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return self._graph(*inputs)  # type: ignore[no-any-return]

    def rerun(self, inputs: Sequence[Any], random_states: RandomStates) -> Sequence[Any]:
        with contextlib.ExitStack() as modes:
            modes.enter_context(random_states.restored())
            modes.enter_context(torch.set_grad_enabled(self._grad_mode))
            for kind, dtype, enabled in self._autocasts:
                modes.enter_context(torch.autocast(kind, dtype, enabled))
            return self(inputs)


def _upstream_outputs(graph: GraphModule) -> dict[int, frozenset[int]]:
    """For each differentiable output, those that it is computed from with no other between. They
    come before it. A write counts for all that share the storage."""
    returned = {storage(node): i for i, node in enumerate(outputs(graph)) if _is_tracked(node)}
    returned.pop(None, None)
    behind: dict[object, frozenset[int]] = {}
    last_write: dict[object, int] = {}

    def place(node: Node) -> object:
        return storage(node) or node

    for number, node in enumerate(graph.graph.nodes):
        writes = node.op != "output" and example(node) is None and node.all_input_nodes
        own = place(node.all_input_nodes[0] if writes else node)
        sources = {place(n) for n in node.all_input_nodes if _is_tracked(n)} - {own}
        if sources and (writes or _is_tracked(node)):
            found = ({returned[s]} if s in returned else behind.get(s, ()) for s in sources)
            behind[own], last_write[own] = frozenset(behind.get(own, ())).union(*found), number
    order = sorted(returned, key=lambda key: last_write.get(key, -1))
    earlier: dict[int, frozenset[int]] = {}
    for key in order:
        earlier[returned[key]] = frozenset(behind.get(key, frozenset()) & earlier.keys())
    return earlier


def _is_tracked(node: object) -> bool:
    leaves = private.tree_leaves(example(node))
    return any(isinstance(leaf, torch.Tensor) and leaf.requires_grad for leaf in leaves)


class Call:
    """One call of a graph, made just before it. `weights` are positions."""

    def __init__(self, graph: PlainGraph, inputs: Sequence[Any], weights: Sequence[int]) -> None:
        self._graph, self._superseded = graph, False
        if graph.upstream:
            self._random_states = RandomStates(graph.gpus)
            self._inputs = [x.clone() if i in graph.written else x for i, x in enumerate(inputs)]
            self._stamps = {position: stamp(inputs[position]) for position in weights}
        self._pass: _Pass | None = None

    def is_superseded(self) -> bool:
        """Whether this backward pass has its gradients, so that the compiled one must not run."""
        return self._superseded

    def track(self, results: Sequence[Any]) -> Sequence[Any]:
        """Gives the results that the caller gets."""
        tensors = [(i, r) for i, r in enumerate(results) if isinstance(r, torch.Tensor)]
        self._positions = [position for position, result in tensors if result.grad_fn is not None]
        if not (self._positions and self._graph.upstream):
            return results
        visible = list(results)
        given = [(i, x) for i, x in enumerate(self._inputs) if isinstance(x, torch.Tensor)]
        with private.as_plain_tensors(), torch.enable_grad():
            self._tracked = [position for position, tensor in given if tensor.requires_grad]
            self._saved = [i for i, x in given if i not in self._stamps and not x.is_inference()]
            differentiable = [self._inputs[position] for position in self._tracked]
            made = _Outputs.apply(self, *(results[i] for i in self._positions), *differentiable)
            for position, output in zip(self._positions, made, strict=True):
                visible[position] = output
            self._link(visible, made[0].grad_fn)
        return visible

    def _link(self, visible: list[Any], node: Any) -> None:
        upstream = {i: u & {*self._positions} for i, u in self._graph.upstream.items()}
        feeding, inflows = set().union(*upstream.values()), dict[int, torch.Tensor]()
        for position, sources in upstream.items():
            if position in self._positions and (sources or position in feeding):
                tokens = (inflows[source] for source in sources)
                visible[position] = _Output.apply(self, position, visible[position], *tokens)
            if position in feeding:
                inflows[position] = _Inflow.apply(self, position, node, visible[position])

    def save(self, context: Any) -> int:
        """Autograd then frees the inputs, checks their versions and shows them to its hooks. Gives
        the number of differentiable results."""
        context.save_for_backward(*(self._inputs[position] for position in self._saved))
        for position in self._saved:
            self._inputs[position] = None
        return len(self._positions)

    def current_pass(self) -> "_Pass":
        if self._pass is None or self._pass.number != private.backward_pass():
            self._pass = _Pass(private.backward_pass())
            private.after_backward(lambda: setattr(self, "_pass", None))
        return self._pass

    def inflow(self, position: int, context: Any) -> torch.Tensor | None:
        """What an output's gradient gets from the outputs that are computed from it."""
        now = self.current_pass()
        now.cause = "the gradient of a returned activation is asked for"
        self._rerun(now, context)
        (gradient,) = now.gradients([now.results[position]])
        now.observed.add(position)
        return gradient

    def finish(self, context: Any, tangents: Sequence[Any]) -> Sequence[torch.Tensor | None]:
        """The gradients of the compiled results, and then those of the inputs."""
        now, self._pass = self.current_pass(), None
        if torch.is_grad_enabled():
            now.cause = "backward is differentiated"
        self._superseded = now.cause is not None
        if now.cause is None:
            return [*tangents, *[None] * len(self._tracked)]
        self._rerun(now, context)
        now.tangents = dict(zip(self._positions, tangents, strict=True))
        edges = context.next_functions[len(tangents) :]
        wanted = [
            i for i, (node, _) in zip(self._tracked, edges, strict=True) if private.will_run(node)
        ]
        found = dict(zip(wanted, now.gradients([now.inputs[i] for i in wanted]), strict=True))
        return [*[None] * len(tangents), *map(found.get, self._tracked)]

    def _rerun(self, now: "_Pass", context: Any) -> None:
        if torch.is_grad_enabled() and self._graph.has_custom_backward:
            raise Error(
                "the backward of a compiled autograd Function cannot be differentiated: make this "
                'call of the model under torch.compiler.set_stance("force_eager")'
            )
        if now.results:
            return
        self._graph.note(f"backward runs it again, as {now.cause}")
        inputs = list(self._inputs)
        for position, then in self._stamps.items():
            if stamp(inputs[position]) != then:
                raise Error(f"{label(inputs[position])} has changed between forward and backward")
        for position, saved in zip(self._saved, context.saved_tensors, strict=True):
            inputs[position] = saved
        with torch.enable_grad():
            aliases = _Aliases.apply(*(inputs[position] for position in self._tracked))
            for position, alias in zip(self._tracked, aliases, strict=True):
                if isinstance(alias, ShardedTensor):
                    alias.regraft_name = inputs[position].regraft_name
                inputs[position] = alias
            now.inputs = list(inputs)
            for position in self._graph.written:
                inputs[position] = inputs[position].clone()
        now.results = self._graph.rerun(inputs, self._random_states)


@dataclasses.dataclass
class _Pass:
    """What one backward pass has found out about a call."""

    number: int
    cause: str | None = None
    tangents: dict[int, torch.Tensor | None] = dataclasses.field(default_factory=dict)
    observed: set[int] = dataclasses.field(default_factory=set)
    """The outputs whose tangents are their whole gradients, as the user's hooks have left them."""
    inputs: Sequence[Any] = ()
    results: Sequence[Any] = ()

    def gradients(self, targets: Sequence[torch.Tensor]) -> Sequence[torch.Tensor | None]:
        known = {i: tangent for i, tangent in self.tangents.items() if tangent is not None}
        roots = [i for i in known if self.results[i].requires_grad]
        if not (roots and targets):
            return [None] * len(targets)
        with self._overriding(known):
            return torch.autograd.grad(
                [self.results[i] for i in roots],
                targets,
                [known[i] for i in roots],
                retain_graph=True,
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )

    @contextlib.contextmanager
    def _overriding(self, known: dict[int, torch.Tensor]) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for position in self.observed & known.keys():
                hook = self.results[position].register_hook(lambda _, i=position: known[i])
                hooks.callback(hook.remove)
            yield


class _Outputs(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: Call, *tensors: torch.Tensor) -> Any:
        context.call = call
        context.set_materialize_grads(False)
        return tuple(result.detach() for result in tensors[: call.save(context)])

    @staticmethod
    @private.never_compiled
    def backward(context: Any, *tangents: torch.Tensor | None) -> Any:
        return None, *context.call.finish(context, tangents)


class _Output(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: Call, position: int, output: Any, *tokens: Any) -> Any:
        context.call, context.position, context.tokens = call, position, len(tokens)
        context.set_materialize_grads(False)
        return output.detach()

    @staticmethod
    @private.never_compiled
    def backward(context: Any, tangent: torch.Tensor | None) -> Any:
        context.call.current_pass().tangents[context.position] = tangent
        return None, None, tangent, *[None] * context.tokens


class _Inflow(torch.autograd.Function):
    """It runs after every output that is computed from this one, and before this one's hooks."""

    @staticmethod
    def forward(context: Any, call: Call, position: int, outputs: Any, output: Any) -> Any:
        context.call, context.position, context.outputs = call, position, outputs
        context.is_observed = watch_gradient(output)
        context.set_materialize_grads(False)
        return output.new_empty(0)

    @staticmethod
    @private.never_compiled
    def backward(context: Any, _: None) -> Any:
        if not context.is_observed():
            return None, None, None, None
        return None, None, None, context.call.inflow(context.position, context.outputs)


class _Aliases(torch.autograd.Function):
    """The gradient of one of these calls no hook of the original, and stops at this graph."""

    @staticmethod
    def forward(context: Any, *tensors: torch.Tensor) -> Any:
        context.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    @private.never_compiled
    def backward(context: Any, *gradients: torch.Tensor | None) -> Any:
        return gradients
