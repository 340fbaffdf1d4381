"""What a call of one of PyTorch's functions does with its tensors, as far as its name tells."""

import enum
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from regraft._compat import private

Function = Callable[..., Any]


class Kind(enum.Enum):
    METADATA = enum.auto()
    """It reads no element."""
    ELEMENTWISE = enum.auto()
    REDUCTION = enum.auto()
    """Of the parts' results, it gives that of the whole."""
    FACTORY = enum.auto()
    """It takes only a dtype and a device from its first tensor."""
    DRAW = enum.auto()
    OTHER = enum.auto()


_METADATA = frozenset(
    """backward data_ptr dim dim_order dir element_size get_device grad
    has_compatible_shallow_copy_type has_names hash is_complex is_conj is_contiguous
    is_floating_point is_inference is_neg is_pinned is_same_size is_shared is_signed is_view len
    ndimension nelement numel register_hook register_post_accumulate_grad_hook requires_grad
    result_type retain_grad share_memory size storage storage_offset stride typed_storage
    untyped_storage""".split()  # noqa: SIM905
)
_VIEW_ATTRIBUTES = ("data", "T", "mT", "H", "mH", "real", "imag")
_ELEMENTWISE = frozenset(
    """bfloat16 bool contiguous copy cpu cuda double empty_like fill float full_like half int long
    ones_like pin_memory to to_copy type type_as zero zeros_like
    fused_adagrad fused_adam fused_adamw fused_sgd""".split()  # noqa: SIM905
)
_NOT_ELEMENTWISE = ("equal", "max", "min", "where")  # each has such an overload, and others
_OPERATORS = {"truediv": "div", "rtruediv": "div", "rdiv": "div", "invert": "bitwise_not"}
_REDUCTIONS = ("linalg_vector_norm", "norm", "sum")
UNSCALE = "amp_foreach_non_finite_check_and_unscale"
"""A gradient scaler's function, which also tells whether an element was not finite."""


class Traits(NamedTuple):
    name: str
    """Without underscores around it, and without `foreach`."""
    kind: Kind
    in_place: bool


@functools.cache
def traits_of(function: Function) -> Traits:
    spelt = function.__name__.partition(".")[0]
    if spelt in ("__get__", "__set__", "__delete__"):
        name = getattr(function.__self__, "__name__", "")  # type: ignore[attr-defined]
        return Traits(name, Kind.OTHER if name in _VIEW_ATTRIBUTES else Kind.METADATA, False)
    name, in_place = spelt.strip("_").removeprefix("foreach_"), spelt.endswith("_")
    if spelt.startswith("__"):
        return _operator(name)
    home = getattr(function, "__module__", None) or ""
    kind = Kind.METADATA if spelt == "detach_" else _kind(name)
    return Traits(name, kind, in_place or home.startswith("torch.distributed"))


def _operator(name: str) -> Traits:
    """Of a method such as `__iadd__`."""
    if name in _METADATA:
        return Traits(name, Kind.METADATA, False)
    for prefix in ("", "r", "i"):
        rest = name.removeprefix(prefix)
        if _is_pointwise(_OPERATORS.get(rest, rest)) or rest in ("and", "or"):
            return Traits(name, Kind.ELEMENTWISE, prefix == "i")
    return Traits(name, Kind.OTHER, name in ("setitem", "ifloordiv", "imod", "irshift"))


def _kind(name: str) -> Kind:
    if name in _METADATA:
        return Kind.METADATA
    if name.startswith("new"):
        return Kind.FACTORY
    if name in ("kaiming_uniform", "dropout") or _has_tag(name, torch.Tag.nondeterministic_seeded):
        return Kind.DRAW
    if name in _ELEMENTWISE or name == UNSCALE or _is_pointwise(name):
        return Kind.ELEMENTWISE
    return Kind.REDUCTION if name in _REDUCTIONS else Kind.OTHER


def name_of(target: object) -> str:
    """Of a node's target, without its overload."""
    return str(getattr(target, "__name__", target)).partition(".")[0]


def is_draw(target: object) -> bool:
    """Of a function, or of a method's name."""
    return _kind(name_of(target).strip("_")) is Kind.DRAW


def is_in_place(target: object) -> bool:
    """Of a function, or of a method's name."""
    name = name_of(target)
    if getattr(operator, name, None) is target:
        return _operator(name).in_place
    return name.endswith("_") and not name.startswith("__")


def changes_geometry(target: object) -> bool:
    """Whether it gives its first tensor other sizes or strides, as `t_` does."""
    name = name_of(target)
    return is_in_place(target) and name != "detach_" and _has_tag(name, torch.Tag.inplace_view)


def _is_pointwise(name: str) -> bool:
    return name not in _NOT_ELEMENTWISE and _has_tag(name, torch.Tag.pointwise)


def _has_tag(name: str, tag: torch.Tag) -> bool:
    packets = (getattr(torch.ops.aten, spelt, None) for spelt in (name, f"{name}_"))
    overloads = (getattr(p, o) for p in packets if private.is_operator(p) for o in p.overloads())  # type: ignore[union-attr]
    return any(tag in overload.tags for overload in overloads)


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Five times as fast as a pytree, which an optimizer's step would feel."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: map_tensors(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return type(value)([map_tensors(change, item) for item in value])
    return value


def written(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The tensors that the call writes."""
    traits = traits_of(function)
    if isinstance(function, private.Operator):
        formals = private.schema(function).arguments
        given = dict(zip((formal.name for formal in formals), args, strict=False)) | dict(kwargs)
        places = [given.get(f.name) for f in formals if f.alias_info and f.alias_info.is_write]
    elif traits.in_place and traits.name.startswith("fused_"):
        places = [args[0], *args[2:]]  # all but the gradients
    elif traits.in_place or kwargs.get("inplace"):
        places = [args[0] if args else next(iter(kwargs.values()))]
    elif kwargs.get("max_norm") is not None:  # an embedding renormalises the rows that it reads
        places = [args[1]]
    else:
        places = [kwargs.get("out")]
    return list(tensors_in(places))


def ignores_gradients(function: Function) -> bool:
    """An initialiser turns autograd off, but only after it has shown its tensor to its class."""
    return getattr(function, "__module__", None) == "torch.nn.init"
