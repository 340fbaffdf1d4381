"""Takes out of Dynamo's graph the last steps to those results that rules have tagged `deferred`.

The graph returns copies of those steps' operands in the place of such a result, so nothing that
happens later can change what it will be.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.fx import Graph, GraphModule, Node

from regraft._compat import private
from regraft._fx.nodes import example, is_dense, outputs, rule_tags, set_rule_tags

_TAG = "deferred"
_CASTS = ("float", "half", "bfloat16", "double")


@dataclass(frozen=True)
class Recipe:
    position: int
    """Among the graph's results as they were."""
    compute: GraphModule
    operands: Sequence[int]
    """Their positions among the results as they are."""


def goes_to_caller(node: Node, others: Sequence[Node]) -> bool:
    """Whether those users only return it, perhaps after a cast, and it has a history."""
    value = example(node)
    if not (is_dense(value) and value.requires_grad and private.version(value) == 0):
        return False
    returned = [user.op == "output" or _is_returned_cast(user) for user in others]
    return len(returned) == 1 and returned[0]


def _is_returned_cast(node: Node) -> bool:
    is_cast = node.op == "call_method" and node.target in _CASTS
    return is_cast and goes_to_caller(node, list(node.users))


def defer_results(graph: GraphModule) -> list[Recipe]:
    """Edits the graph."""
    results = outputs(graph)
    chosen = {i: steps for i, node in enumerate(results) if (steps := _last_steps(node, results))}
    kept = [node for i, node in enumerate(results) if i not in chosen]
    recipes = []
    for position, steps in chosen.items():
        recipe, copies, first = Graph(), dict[Node, Node](), len(kept)
        readers = {n: step for step in steps[::-1] for n in step.all_input_nodes if n not in steps}
        for operand, reader in readers.items():
            copies[operand] = recipe.placeholder(operand.name)
            kept.append(_snapshot(operand, reader))
        for step in steps:
            copies[step] = recipe.node_copy(step, copies.__getitem__)
            copies[step].meta = {}
        recipe.output(copies[steps[-1]])
        compute = GraphModule(torch.nn.Module(), recipe)
        recipes.append(Recipe(position, compute, range(first, len(kept))))
    if recipes:
        graph.graph.output_node().args = (tuple(kept),)
        for step in sorted({step for steps in chosen.values() for step in steps}, reverse=True):
            if not step.users:
                graph.graph.erase_node(step)
        graph.recompile()
    return recipes


def _last_steps(result: object, results: Sequence[object]) -> list[Node]:
    """In their order."""
    if not isinstance(result, Node) or results.count(result) > 1:
        return []
    last = result.all_input_nodes[0] if _is_returned_cast(result) else result
    if not (_TAG in rule_tags(last) and goes_to_caller(result, [result.graph.output_node()])):
        return []
    found, pending = {result, last}, [last]
    while pending:
        tagged = {node for node in pending.pop().all_input_nodes if _TAG in rule_tags(node)}
        pending += tagged - found
        found |= tagged
    return sorted(found)


def _snapshot(operand: Node, reader: Node) -> Node:
    with operand.graph.inserting_before(reader):
        copy = operand.graph.call_function(_copy, (operand,))
    copy.meta = {key: value for key, value in reader.meta.items() if key != "example_value"}
    set_rule_tags(copy, {_TAG: True})
    return copy


def _copy(operand: object) -> object:
    return operand.clone() if isinstance(operand, torch.Tensor) else operand
