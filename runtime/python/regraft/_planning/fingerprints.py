"""Says which collectives a graph runs, and for which parameters, in words that all ranks share."""

from collections.abc import Sequence

from regraft._distributed.axes import Groups
from regraft._distributed.collective_checker import CollectiveFingerprint
from regraft._ir.terms import Node, TensorType, Value, spell, values_in


def fingerprints(
    nodes: Sequence[Node], collectives: Sequence[int], model: str
) -> list[CollectiveFingerprint]:
    """Of forward and of backward. `collectives` are positions among the nodes."""
    owners = _weights(nodes) | _gradients(nodes)
    phrases: tuple[list[str], list[str]] = [], []
    shared: tuple[list[str], list[str]] = [], []
    for node in (nodes[position] for position in collectives):
        if _is_on_activations(node):
            shared[node.in_backward].append(f"{node.op} of an activation{model}")
            continue
        operands = list(values_in(node.arguments))
        # One value may be the gradient of several parameters, so a result tells best.
        known = (
            owners.get(r.name) or owners.get(o.name)
            for o, r in zip(operands, node.results, strict=False)
        )
        names = list(filter(None, known))
        details = [
            *map(_static_type, operands),
            *(spell(a) for a in node.arguments if not any(values_in([a]))),
        ]
        subject = ", ".join(names) or "an activation"
        phrases[node.in_backward].append(f"{node.op} of {subject}{model} ({', '.join(details)})")
    splits = [f"the work on a shared batch{model}"] * any(
        Groups.of(node.tags).batch for node in nodes if node.op == "param"
    )
    return [
        CollectiveFingerprint(*splits, *everyone, own=CollectiveFingerprint(*own))
        for everyone, own in zip(phrases, shared, strict=True)
    ]


def has_fixed_sizes(collective: Node) -> bool:
    """Whether its phrase tells all that it sends, so that a rank with another batch can join it."""
    if _is_on_activations(collective) or collective.op == "comm.all_gather_once":
        return False
    types = (value.type for value in values_in(collective.arguments))
    return all(
        isinstance(t, TensorType) and all(isinstance(s, int) for s in t.shape) for t in types
    )


def _is_on_activations(collective: Node) -> bool:
    return collective.arguments[-1] in ("model", "tp", "sp")


def _weights(nodes: Sequence[Node]) -> dict[str, str]:
    """The values that are computed from one parameter alone, with its name."""
    found: dict[str, str] = {}
    for node in nodes:
        owners = {found.get(value.name) for value in values_in(node.arguments)}
        if node.op == "param":
            owners = {node.arguments[0]}
        if len(owners) == 1 and (owner := owners.pop()) is not None:
            found |= {result.name: owner for result in node.results}
    return found


def _gradients(nodes: Sequence[Node]) -> dict[str, str]:
    """The values that become a parameter's gradient, each operand by way of its own result."""
    parameters = {node.results[0].name: node.arguments[0] for node in nodes if node.op == "param"}
    found = {}
    for node in reversed(nodes):
        if node.op == "grad" and (name := parameters.get(node.arguments[0].name)):
            found[node.arguments[1].name] = f"the gradient of {name}"
        elif len(operands := list(values_in(node.arguments))) == len(node.results):
            pairs = zip(operands, node.results, strict=True)
            found |= {operand.name: found[r.name] for operand, r in pairs if r.name in found}
    return found


def _static_type(value: Value) -> str:
    """Strides may differ between ranks, and so may the names of symbols."""
    if not isinstance(value.type, TensorType):
        return "a number"
    sizes = (str(size) if isinstance(size, int) else "?" for size in value.type.shape)
    return f"{value.type.dtype}[{', '.join(sizes)}]"
