"""Operator declarations from PyTorch's schemas."""

from collections.abc import Sequence
from typing import Any

import torch

import regraft._compat.kernels  # noqa: F401 (rules may name its operators)
from regraft._compat import private
from regraft._compat.literals import to_word
from regraft._compat.private import Operator, SchemaArgument
from regraft._engine import spell
from regraft._support.errors import Unsupported

_KINDS = {
    "number": "Scalar",
    "ScalarType": "Type",
    "Generator": "Any",
    **{name: name for name in ("Tensor", "int", "float", "bool", "str")},
    **{name: name for name in ("Device", "Layout", "MemoryFormat")},
}
_DIMENSIONS = {"dim", "dims", "dim0", "dim1", "dim2", "start_dim", "end_dim"}

# What the schemas leave unsaid. The tests hold these against the real kernels.
_ADDS_A_DIMENSION = {"unsqueeze", "unsqueeze_", "unsqueeze_copy", "stack", "_stack"}
_COUNTS_IN_ANOTHER_RANK = {"diag_embed", "tile", "linalg_tensorsolve", "fft_fftfreq"}
_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk", "lift", "data"}
_MAY_RETURN_THEIR_ARGUMENT = {
    *("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", "type_as"),
    *("atleast_1d", "atleast_2d", "atleast_3d", "broadcast_tensors", "meshgrid", "sum_to_size"),
    *("to_dense", "einsum", "cartesian_prod", "conj_physical", "dequantize"),
    *("flatten_dense_tensors", "unflatten_dense_tensors"),
}
_WRITE_RUNNING_STATISTICS = {
    *("batch_norm", "native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "instance_norm"),
    *("_batch_norm_impl_index", "batch_norm_update_stats"),
}
_MAY_BE_ABSENT = {"attn_bias", "cum_seq_q", "cum_seq_k"}  # in the backward of fused attention


def find_operator(name: str) -> Operator | None:
    namespace, base, overload = [*name.split(".", 2), "default"][:3]
    found = getattr(getattr(getattr(torch.ops, namespace), base, None), overload, None)
    return found if isinstance(found, Operator) else None


def call_operator(op: Operator, arguments: Sequence[object]) -> list[Any]:
    """Takes one argument for each parameter, and gives the results as a flat list."""
    pairs = list(zip(private.schema(op).arguments, arguments, strict=True))
    result = op(
        *(value for parameter, value in pairs if not parameter.kwarg_only),
        **{parameter.name: value for parameter, value in pairs if parameter.kwarg_only},
    )
    return private.tree_leaves(result) if private.schema(op).returns else []


def operator_name(op: Operator) -> str:
    return str(op).removesuffix(".default")


def declare_by_name(name: str) -> str:
    """The declaration of a registered operator, or nothing."""
    op = find_operator(name)
    try:
        return "" if op is None else declaration(op)
    except Unsupported:
        return ""


def declaration(op: Operator) -> str:
    schema = private.schema(op)
    name = operator_name(op)
    base = name.split(".")[1] if op.namespace == "aten" else ""
    if base in ("set", "set_"):
        raise Unsupported(f"a signature cannot say that {name} gives a tensor another's storage")
    hidden_alias = "a" if base in _VIEWS | _MAY_RETURN_THEIR_ARGUMENT else ""

    parameters = []
    first_tensor = next((a for a in schema.arguments if "Tensor" in str(a.real_type)), None)
    for argument in schema.arguments:
        label = _label(argument) or (hidden_alias if argument is first_tensor else "")
        if base in _WRITE_RUNNING_STATISTICS and argument.name.startswith("running_"):
            label = f"{argument.name}!"
        if argument.kwarg_only and "*" not in parameters:
            parameters.append("*")
        parameters.append(f"{_kind(argument, label, base)} {argument.name}{_default(argument)}")

    results = [_kind(result, _label(result) or hidden_alias, "") for result in schema.returns]
    returned = results[0] if len(results) == 1 else f"({', '.join(results)})"
    traits = _traits(op, base)
    return f"op {name}({', '.join(parameters)}) -> {returned}{traits and ' is '}{traits}"


def _label(argument: SchemaArgument) -> str:
    info = argument.alias_info
    if info is None:
        return ""
    # The label of a list's items is not exposed. Such operators have only the one.
    return min(info.before_set, default="a") + ("!" if info.is_write else "")


def _kind(argument: SchemaArgument, label: str, base: str) -> str:
    text, suffix = str(argument.real_type), ""
    while text.endswith("]"):
        wrapper, _, text = text[:-1].partition("[")
        suffix = {"Optional": "?", "List": "[]"}.get(wrapper, "[][]") + suffix
    if text not in _KINDS or suffix.count("[]") > 1:
        raise Unsupported(f"a graph file cannot hold an argument of the type {argument.real_type}")
    kind = _KINDS[text]
    if base.endswith("_backward") and argument.name in _MAY_BE_ABSENT:
        suffix = "?"
    counts_in_rank = base and base not in _COUNTS_IN_ANOTHER_RANK and "backward" not in base
    if kind == "int" and argument.name in _DIMENSIONS and counts_in_rank:
        kind = "NewDim" if base in _ADDS_A_DIMENSION else "Dim"
    return f"{kind}({label}){suffix}" if label else kind + suffix


def is_dimension(op: Operator, argument: SchemaArgument) -> bool:
    """Whether a pattern binds it in its positive form."""
    base = operator_name(op).split(".")[1] if op.namespace == "aten" else ""
    return _kind(argument, "", base).startswith(("Dim", "NewDim"))


def default_of(argument: SchemaArgument) -> Any:
    value, kind = argument.default_value, str(argument.real_type)
    # Schemas hold these as their numbers in C++.
    if value is not None and any(name in kind for name in ("ScalarType", "MemoryFormat", "Layout")):
        return private.enumerator(kind, value)
    return value


def _default(argument: SchemaArgument) -> str:
    if not argument.has_default_value():
        return ""
    value = default_of(argument)
    plain = value is None or isinstance(value, bool | int | float | str | list)
    return "=" + spell(value if plain else to_word(value))


def _traits(op: Operator, base: str) -> str:
    schema = private.schema(op)
    if torch.Tag.nondeterministic_seeded in op.tags:
        traits = ["effect(random)"]
    elif not schema.returns and not schema.is_mutable:
        traits = ["effect(io)"]  # an assertion or a print: it is only there for its effect
    else:
        traits = ["pure"]
    aliases = any(result.alias_info is not None for result in schema.returns)
    if base in _VIEWS or (base and aliases and not schema.is_mutable and _always_aliases(op, base)):
        traits.append("view")
    if torch.Tag.inplace_view in op.tags:
        traits.append("strided")  # it changes the shape or the strides of the tensor that it writes
    if op.namespace not in ("aten", "prims"):
        traits.append("reads(device)")  # a custom kernel may launch on the current device
    return ", ".join(traits)


def _always_aliases(op: Operator, base: str) -> bool:
    """Composite operators such as `reshape` and `to` copy when they cannot give a view."""
    return not private.is_composite(op) and base != "lift_fresh_copy"
