"""ONNX's types, tensors and attributes as the engine's terms, and back."""

from collections.abc import Callable
from typing import Any

import numpy
from onnx import AttributeProto, TensorProto, TypeProto, helper, numpy_helper

from regraft._ir.terms import Size, TensorType, UnrankedType, Word
from regraft._support.errors import Error

_SHARED = {
    "FLOAT": "f32", "DOUBLE": "f64", "FLOAT16": "f16", "BFLOAT16": "bf16", "BOOL": "bool",
    "INT8": "i8", "INT16": "i16", "INT32": "i32", "INT64": "i64",
    "UINT8": "u8", "UINT16": "u16", "UINT32": "u32", "UINT64": "u64",
    "COMPLEX64": "c64", "COMPLEX128": "c128", "FLOAT8E4M3FN": "f8e4m3", "FLOAT8E5M2": "f8e5m2",
}  # fmt: skip
DTYPES = {
    number: _SHARED.get(name, f"onnx_{name.lower()}")
    for name, number in TensorProto.DataType.items()
    if number != TensorProto.UNDEFINED
}
NUMBERS = {dtype: number for number, dtype in DTYPES.items()}
PLAIN = frozenset(_SHARED.values()) - {"bf16", "u64", "c64", "c128", "f8e4m3", "f8e5m2"}
"""The dtypes whose every element is one of the engine's numbers."""


def spell_type(given: TypeProto, spell_size: Callable[[str], str]) -> str:
    """`spell_size` takes the name of a size that is no number, which may be empty."""
    tensor = given.tensor_type
    if tensor.elem_type not in DTYPES:
        return _spell_container(given) or "?"
    if not tensor.HasField("shape"):
        return f"{DTYPES[tensor.elem_type]}[*]"
    sizes = (
        str(size.dim_value) if is_number(size) else spell_size(size.dim_param)
        for size in tensor.shape.dim
    )
    return f"{DTYPES[tensor.elem_type]}[{', '.join(sizes)}]"


def is_number(size: Any) -> bool:
    """Some exporters write -1 for a size that varies."""
    return bool(size.HasField("dim_value") and size.dim_value >= 0)


def _spell_container(given: TypeProto) -> str | None:
    """What a sequence holds counts by its dtype alone."""
    kind = given.WhichOneof("value")
    if kind == "tensor_type":
        return DTYPES.get(given.tensor_type.elem_type)
    if kind not in ("sequence_type", "optional_type"):
        return None
    inner = _spell_container(getattr(given, kind).elem_type)
    return inner and f"onnx_{kind.removesuffix('_type')}<{inner}>"


def type_proto(type_: object) -> TypeProto:
    match type_:
        case TensorType(dtype, shape):
            sizes = [size.text if isinstance(size, Size) else size for size in shape]
            return helper.make_tensor_type_proto(number_of(dtype), sizes)
        case Word("onnx_sequence", [inner]):
            return helper.make_sequence_type_proto(type_proto(inner))
        case Word("onnx_optional", [inner]):
            return helper.make_optional_type_proto(type_proto(inner))
        case UnrankedType(dtype) | Word(dtype):
            return helper.make_tensor_type_proto(number_of(dtype), None)
    return TypeProto()


def number_of(dtype: str) -> int:
    if dtype not in NUMBERS:
        raise Error(f"ONNX has no type {dtype}")
    return int(NUMBERS[dtype])


def shortest(number: float, dtype: Any = numpy.float32) -> float:
    """The float with the fewest digits that rounds to the same narrow one."""
    short = float(str(dtype(number)))
    return short if float(dtype(short)) == number else number


def elements_of(array: numpy.ndarray[Any, Any]) -> list[Any]:
    flat: list[Any] = array.ravel().tolist()
    return [shortest(x, array.dtype.type) for x in flat] if array.dtype.kind == "f" else flat


def make_tensor(type_: TensorType, elements: list[Any]) -> TensorProto:
    """Floats round and overflow, as they would in the model."""
    dtype = helper.tensor_dtype_to_np_dtype(number_of(type_.dtype))
    with numpy.errstate(all="ignore"):
        array = numpy.array(elements).astype(dtype).reshape(type_.shape)  # type: ignore[arg-type]
    if dtype.kind in "iu" and array.ravel().tolist() != elements:
        raise Error(f"a constant of the type {type_.dtype} cannot hold {elements}")
    return numpy_helper.from_array(array)


def attribute_term(attribute: AttributeProto) -> Any:
    """None for what no literal can hold: a tensor, a graph, a type, or bytes that are no text."""
    try:
        match attribute.type:
            case AttributeProto.INT:
                return attribute.i
            case AttributeProto.INTS:
                return list(attribute.ints)
            case AttributeProto.FLOAT:
                return shortest(attribute.f)
            case AttributeProto.FLOATS:
                return [shortest(number) for number in attribute.floats]
            case AttributeProto.STRING:
                return attribute.s.decode()
            case AttributeProto.STRINGS:
                return [text.decode() for text in attribute.strings]
    except UnicodeDecodeError:
        pass
    return None
