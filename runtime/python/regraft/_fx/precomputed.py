"""The operator that stands in an FX graph for the calls that rules have tagged `precomputed`.

It carries those calls as the text of a graph file, and takes the weights. So the graph has no state
of its own, follows its weights, and can be copied and saved. Whatever traces or differentiates it
sees the calls themselves.
"""

import functools
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from regraft._compat import private
from regraft._engine import Module
from regraft._fx.emitter import emit
from regraft._fx.pass_importer import traced
from regraft._runtime import HeldResults, Precomputation, Recipe
from regraft._support.errors import Error

_REMEMBERED_RECIPES = 1024


class PrecomputedOperator:
    """`torch.ops.regraft.precomputed`. A process can have only one."""

    def __init__(self, read: Callable[[str], Module]) -> None:
        self.held = HeldResults()
        self._recipe = functools.lru_cache(_REMEMBERED_RECIPES)(lambda text: Recipe(read(text)))
        self._plain = functools.lru_cache(_REMEMBERED_RECIPES)(lambda text: _as_fx(read(text)))
        self._watched = weakref.WeakSet[torch.UntypedStorage]()
        self._library = torch.library.Library("regraft", "FRAGMENT")
        self._library.define("precomputed(str recipe, Tensor[] weights) -> Tensor[]")
        self._library.impl("precomputed", self._run, "CompositeImplicitAutograd")

    def _run(self, text: str, weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        learns = torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)
        if learns or not private.are_ordinary(weights):
            return list(self._plain(text).forward(*weights))
        before = self.held.computations()
        try:
            results = self.held.fetch(self._recipe(text), weights)
        except Error as error:
            raise Error(
                f"the weights no longer suit what the pass has made of them ({error}): "
                "convert the model first, and then apply the pass"
            ) from None
        if self.held.computations() != before:
            for storage in (weight.untyped_storage() for weight in weights):
                self._free_results_with(storage)
        return results

    def _free_results_with(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._watched:
            self._watched.add(storage)
            weakref.finalize(storage, self.held.forget, private.id_of(storage)).atexit = False  # type: ignore[misc]


def _as_fx(recipe: Module) -> GraphModule:
    *nodes, returned = recipe.nodes(recipe.graphs()[-1])
    inputs = [node.results[0] for node in nodes if node.op == "input"]
    return emit([node for node in nodes if node.op != "input"], inputs, returned.arguments[0])


def hold_results(
    graph: Graph, ahead: Precomputation, values: Mapping[str, Node], inputs: Sequence[str]
) -> None:
    """Puts the operator in the place of each part. `values` has the graph's nodes by their names
    in the engine's graph, and `inputs` the names of its inputs."""
    places = {node: place for place, node in enumerate(graph.nodes)}
    replaced = []
    for part in ahead.parts:
        weights = [values[inputs[position]] for position in part.weights]
        results = [values[name] for name in part.results]
        with graph.inserting_before(first := min(results, key=places.__getitem__)):
            for late in (weight for weight in weights if places[weight] > places[first]):
                first.prepend(late)
                places[late] = places[first]
            operands = (part.recipe.text(), weights)
            call = graph.call_function(torch.ops.regraft.precomputed.default, operands)
            call.meta = first.meta | {"val": list(map(traced, results))}
            for index, result in enumerate(results):
                item = graph.call_function(getitem, (call, index))
                item.meta = dict(result.meta)
                result.replace_all_uses_with(item)
        replaced += results
    _erase_unused(graph, replaced)


def _erase_unused(graph: Graph, roots: Collection[Node]) -> None:
    """With the calls that only they have read."""
    candidates = set(roots)
    node: Any
    for node in reversed(graph.nodes):
        if node in candidates and node.op == "call_function" and not node.users:
            candidates.update(node.all_input_nodes)
            graph.erase_node(node)
