"""Operators and their schemas."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

Operator = torch._ops.OpOverload
HigherOrderOperator = torch._ops.HigherOrderOperator
SchemaArgument = torch._C.Argument
NATIVE_MODULES = tuple(f"torch._C._{name}" for name in ("nn", "linalg", "special", "fft"))
"""The `__module__` of the functions that PyTorch has generated for operators."""
FUNCTIONALIZED = torch.ops.higher_order.auto_functionalized
"""What AOTAutograd wraps a custom operator in, if that writes an argument."""
DRAW_AND_SAVE_STATE = torch._prims.rng_prims.run_and_save_rng_state
DRAW_WITH_STATE = torch._prims.rng_prims.run_with_rng_state


def schema(op: Operator) -> torch._C.FunctionSchema:
    return op._schema


def fixed_length(argument: SchemaArgument) -> int | None:
    """The 2 of `int[2] stride`."""
    return getattr(argument, "N", None)


def operator_names() -> list[str]:
    return [name.replace("::", ".") for name in torch._C._dispatch_get_all_op_names()]


def is_composite(op: Operator) -> bool:
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def enumerator(kind: str, number: int) -> object:
    """The dtype, memory format or layout that a schema's default stands for."""
    if "ScalarType" in kind:
        return {3: torch.int32, 4: torch.int64, 6: torch.float32, 7: torch.float64}[number]
    if "MemoryFormat" in kind:
        return [torch.contiguous_format, torch.preserve_format, torch.channels_last][number]
    return {0: torch.strided}[number]


def is_operator(target: object) -> bool:
    return isinstance(target, Operator | torch._ops.OpOverloadPacket)


def is_custom_operator(target: object) -> bool:
    if isinstance(target, torch._ops.OpOverloadPacket):
        return not target._qualified_op_name.startswith(("aten::", "prims::"))
    return isinstance(target, Operator) and target.namespace not in ("aten", "prims")


def written_parameters(op: Operator) -> list[str]:
    return [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]


def written_arguments(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Those that any of the operator's overloads would write."""
    is_one = isinstance(target, Operator)
    found = []
    for op in [target] if is_one else (getattr(target, name) for name in target.overloads()):
        given = {a.name: value for a, value in zip(op._schema.arguments, args, strict=False)}
        found += [{**given, **kwargs}.get(name) for name in written_parameters(op)]
    return found


def attention_priorities() -> list[int]:
    """The order in which attention's kernels are tried."""
    return torch._C._get_sdp_priority_order()
