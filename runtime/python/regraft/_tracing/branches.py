"""Keeps a graph whole at a branch on a tensor, where the way can be told before the graph runs.

A draw may be compared with a bound that it cannot reach, as by a layer drop of 0. Or the condition
follows from one input of integers, as in "the mask has no padding". That becomes a guard.
A test of a size needs no guard where the next test is false, as in `length > 1 and mask is None`.
"""

import operator
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable, TensorVariable, TorchInGraphFunctionVariable
from torch._dynamo.variables.tensor import SymNodeVariable
from torch._guards import TracingContext
from torch.fx import Graph, GraphModule, Node

from regraft._compat import private
from regraft._compat.functions import is_draw
from regraft._fx.nodes import example, is_dense
from regraft._fx.regions import is_plain
from regraft._tracing.overrides import install_check, instead_of, traced_call

_MOST_GUARDS = 2
"""In one graph. Each may double the number of compiles."""
_MOST_NODES = 16
_JUMPS = {f"POP_JUMP{way}_IF_{on}" for way in ("", "_FORWARD") for on in ("FALSE", "TRUE")}
_JUMPS |= {"TO_BOOL"}
_GLUE = ("COPY", "TO_BOOL", "POP_TOP", "NOT_TAKEN")


@instead_of(InstructionTranslatorBase, "step")
def _step(theirs: Any, tx: Any) -> Any:
    position = tx.instruction_pointer
    if position is not None and tx.instructions[position].opname in _JUMPS and traced_call(tx):
        top = tx.stack[-1]
        if type(top) is TensorVariable and (way := _decide(top.proxy.node, tx)) is not None:
            is_jump = tx.instructions[position].opname != "TO_BOOL"
            if is_jump or tx.instructions[position + 1].opname in _JUMPS:
                tx.stack[-1] = ConstantVariable.create(way)
    elif position and tx.instructions[position - 1].opname == "COMPARE_OP" and traced_call(tx):
        _skip_idle_test(tx, position)
    return theirs(tx)


def _skip_idle_test(tx: Any, position: int) -> None:
    later = (each for each in tx.instructions[position : position + 16] if each.opname not in _GLUE)
    match [(each.opname.removesuffix("_BORROW"), each) for each in later][:5]:
        case [
            (first, jump),
            ("LOAD_FAST", load),
            ("LOAD_CONST", none),
            ("IS_OP", test),
            (second, again),
        ] if "_IF_FALSE" in first and first == second and jump.target is again.target:
            kinds = type(tx.stack[-1]), type(tx.symbolic_locals.get(load.argval))
            if none.argval is None and not test.arg and kinds == (SymNodeVariable, TensorVariable):
                tx.stack[-1] = ConstantVariable.create(False)


@instead_of(TorchInGraphFunctionVariable, "call_function")
def _call_operator(theirs: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """No operator takes a test of a size for a flag, as in `is_causal=length > 1`."""

    def decided(given: Any) -> Any:
        is_test = type(given) is SymNodeVariable and isinstance(given.sym_num, torch.SymBool)
        if is_test and not private.depends_on_data(given.sym_num) and traced_call(tx):
            return ConstantVariable.create(given.evaluate_expr())
        return given

    return theirs(function, tx, args, {name: decided(given) for name, given in kwargs.items()})


def _decide(condition: Node, tx: Any) -> bool | None:
    if not _is_unwritten(condition) or not private.statically_known_true(
        example(condition).numel() == 1
    ):
        return None
    way = _compared_draw(condition)
    return _guarded(condition, tx) if way is None and tx.output.is_root_tracer() else way


def _is_unwritten(node: Node) -> bool:
    value = example(node)
    return is_dense(value) and not value.is_inference() and private.version(value) == 0


def _compared_draw(condition: Node) -> bool | None:
    """The draw itself stays in the graph, as it advances the generator."""
    if condition.target not in (operator.lt, operator.ge):
        return None
    draw, bound = condition.args
    if getattr(draw, "target", None) is not torch.rand or not _is_unwritten(draw):  # type: ignore[arg-type]
        return None
    if not isinstance(bound, int | float) or 0 < bound < 1:
        return None
    return (bound >= 1) == (condition.target is operator.lt)


def _guarded(condition: Node, tx: Any) -> bool | None:
    nodes = _ancestors(condition)
    inputs = [node for node in nodes if node.op == "placeholder"]
    guarded = vars(TracingContext.get()).setdefault("regraft_conditions", set())
    if len(inputs) != 1 or example(inputs[0]).is_floating_point():
        return None
    graph, copies = Graph(), dict[Node, Node]()
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta = {}
    graph.output(copies[condition])
    compute, given = GraphModule(torch.nn.Module(), graph), inputs[0].meta["grapharg"]

    def way_of(tensor: object) -> bool | None:
        try:
            with private.real_tensors():
                return bool(compute.forward(tensor))
        except (RuntimeError, TypeError, IndexError, AttributeError):
            return None  # another guard fails too, or the model's own call will raise

    name = given.source.name, *(str(node.target) for node in nodes)
    if len(guarded | {name}) > _MOST_GUARDS or (way := way_of(given.example)) is None:
        return None
    guarded.add(name)
    claim = f"takes the same branch at {tx.frame_summary().name}:{tx.lineno}"
    install_check(given.source, lambda tensor: way_of(tensor) is way, claim)
    return way


def _ancestors(condition: Node) -> list[Node]:
    """In their order, or none if they cannot be computed apart."""
    found, pending = {condition}, [condition]
    while pending:
        node = pending.pop()
        is_pure = node.op == "placeholder" or (is_plain(node) and not is_draw(node.target))
        is_own = not private.is_custom_operator(node.target) and "empty" not in str(node.target)
        if not (is_pure and is_own and _is_unwritten(node)) or len(found) > _MOST_NODES:
            return []
        pending += set(node.all_input_nodes) - found
        found.update(node.all_input_nodes)
    return sorted(found)
