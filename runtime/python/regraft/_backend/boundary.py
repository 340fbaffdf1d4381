"""Moves out of Dynamo's graph what only the caller's own tensors can do.

AOTAutograd's outputs are new tensors, and its inputs are shards. So a view of a parameter, a view
of another output, and a write that autograd records on an input all happen in an epilogue, which
runs uncompiled after the graph.
"""

import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from regraft._compat import private
from regraft._distributed.unshard import unsharded
from regraft._fx.nodes import dense_examples, example, is_dense, outputs, placeholders, storage
from regraft._model.modules import hand_out
from regraft._support.errors import Unsupported


class Boundary:
    def __init__(self, graph: GraphModule) -> None:
        """Edits the graph."""
        self._graph, self._inputs = graph.graph, placeholders(graph)
        self._epilogue = Graph()
        self._given, self._results = map(self._epilogue.placeholder, ("given", "results"))
        self._returned: dict[Node, int] = {}
        self._values: dict[Node, Node] = {}
        self.copied = [i for i, node in enumerate(self._inputs) if _is_written_with_history(node)]
        """The inputs that the epilogue writes, of which the graph must be given copies."""
        self._copies = {self._write_to_copy(self._inputs[i]): self._inputs[i] for i in self.copied}
        original = outputs(graph)
        self._shared = Counter(map(storage, {*original, *self._copies}))
        for copy, written in self._copies.items():
            self._epilogue.call_method("copy_", (self._value(written), self._result(copy)))
            self._values[copy] = self._value(written)
        self._epilogue.output([map_arg(returned, self._value) for returned in original])
        self._finish = None
        if self.copied or list(self._returned) != original:
            self._graph.output_node().args = (tuple(self._returned),)
            self._finish = GraphModule(torch.nn.Module(), self._epilogue)
        self.results = outputs(graph)
        del self._graph, self._inputs, self._copies
        del self._returned, self._values

    def finish(self, given: Sequence[Any], results: Sequence[Any]) -> Sequence[Any]:
        """What Dynamo's graph would have returned."""
        if self._finish is None:
            return results
        with torch.enable_grad():
            return self._finish.forward(given, results)  # type: ignore[no-any-return]

    def _write_to_copy(self, written: Node) -> Node:
        if sum(storage(node) == storage(written) for node in self._inputs) > 1:
            raise Unsupported("two inputs alias each other, and one is written")
        with self._graph.inserting_after(self._inputs[-1]):
            copy = self._graph.call_method("clone", (written,))
        copy.meta["example_value"] = example(written)
        written.replace_all_uses_with(copy, lambda user: user is not copy)
        return copy

    def _value(self, node: Node) -> Node:
        """The epilogue's node for one of the graph's."""
        if node not in self._values:
            self._values[node] = self._compute(node)
        return self._values[node]

    def _compute(self, node: Node) -> Node:
        if node.op == "placeholder":
            position = self._inputs.index(node)
            return self._epilogue.call_function(operator.getitem, (self._given, position))
        if node.target is unsharded:
            return self._epilogue.call_function(hand_out, map_arg(node.args[:3], self._value))
        if (base := self._base(node)) is None or not self._is_outside(node):
            return self._result(node)
        if example(node) is example(base):  # a write, or a conversion that changed nothing
            return self._value(base)
        view = self._epilogue.node_copy(node, self._value)
        view.meta = {}
        if storage(node) and not example(node).requires_grad:  # perhaps taken under no_grad
            return self._epilogue.call_method("detach", (view,))
        return view

    def _base(self, node: Node) -> Node | None:
        """The operand that it is a view of. An item of `split` is one by way of the tuple."""
        if node.target is unsharded or node in self._copies:
            return None
        own = set(map(private.storage_id, dense_examples(node)))
        for operand in node.all_input_nodes:
            if isinstance(operand.target, private.HigherOrderOperator):
                continue
            if not own.isdisjoint(map(private.storage_id, dense_examples(operand))):
                return operand
        return None

    def _is_outside(self, view: Node) -> bool:
        root = view
        while (base := self._base(root)) is not None:
            root = base
        if root.target is unsharded or root.op == "placeholder" or root in self._copies:
            return True
        tensor = example(root)
        is_tensor = isinstance(tensor, torch.Tensor)
        return is_tensor and tensor.requires_grad and self._shared[storage(root)] > 1

    def _result(self, node: Node) -> Node:
        position = self._returned.setdefault(node, len(self._returned))
        return self._epilogue.call_function(operator.getitem, (self._results, position))


def _is_written_with_history(node: Node) -> bool:
    tensor = example(node)
    if not is_dense(tensor) or tensor.is_leaf or private.version(tensor) == 0:
        return False
    if not private.has_traced_history(tensor):  # which AOTAutograd would give it
        raise Unsupported("it writes a differentiable input under no_grad")
    return True
