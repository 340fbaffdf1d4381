"""What rules may know of the tensors that are too large to be constants."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from onnx import TensorProto, helper, numpy_helper

from regraft._onnx.literals import DTYPES, PLAIN, elements_of
from regraft._support.errors import Error

_GLANCE = 64  # bytes, which tell nearly all tensors apart
_MOST_FILLED = 2**20  # elements, past which a tensor is not copied for that question alone
_MOST_BOUNDED = 2**23  # the same, far above a convolution's weight


def tags_of(weights: Mapping[str, TensorProto]) -> dict[str, dict[str, Any]]:
    """`filled` where all elements are one number, `same_as` where weights are equal, and
    `bounds` in f16."""
    tags: dict[str, dict[str, Any]] = {name: {"frozen": True} for name in weights}
    alike = defaultdict(list)
    shapes = Counter((tensor.data_type, *tensor.dims) for tensor in weights.values())
    for name, tensor in weights.items():
        if tensor.data_type == TensorProto.FLOAT16 and (bounds := _bounds(tensor)):
            tags[name]["bounds"] = bounds
        if math.prod(tensor.dims) > _MOST_FILLED and shapes[tensor.data_type, *tensor.dims] == 1:
            continue
        if data := _content(tensor):
            alike[tensor.data_type, *tensor.dims, data[:_GLANCE], data[-_GLANCE:]].append(name)
            if (element := _only_element(name, tensor, data)) is not None:
                tags[name]["filled"] = element
    for names in (names for names in alike.values() if len(names) > 1):
        firsts: dict[bytes, str] = {}
        for name in names:
            if (first := firsts.setdefault(_content(weights[name]), name)) != name:
                tags[name]["same_as"] = tags[first]["same_as"] = first
    return tags


def _content(tensor: TensorProto) -> bytes:
    """Empty for external data, which is not read for this."""
    if tensor.HasField("raw_data") or tensor.data_location == TensorProto.EXTERNAL:
        return bytes(tensor.raw_data)
    fields = {field.name: value for field, value in tensor.ListFields()}
    data = {name: value for name, value in fields.items() if name.endswith("_data")}
    return bytes(TensorProto(**data).SerializeToString())


def _bounds(tensor: TensorProto) -> list[float] | None:
    if tensor.data_location == TensorProto.EXTERNAL or math.prod(tensor.dims) > _MOST_BOUNDED:
        return None
    try:
        wide = numpy_helper.to_array(tensor).astype("f")
        return [float(wide.min()), float(wide.max())]
    except ValueError:
        return None


def _only_element(name: str, tensor: TensorProto, data: bytes) -> Any:
    if DTYPES[tensor.data_type] not in PLAIN:
        return None
    width = helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    if tensor.HasField("raw_data") and len(data) != (wanted := width * math.prod(tensor.dims)):
        raise Error(f"the tensor {name!r} is damaged: it has {len(data)} bytes, and needs {wanted}")
    if tensor.HasField("raw_data") and data[width:_GLANCE] != data[:_GLANCE][:-width]:
        return None
    try:
        flat = numpy_helper.to_array(tensor).ravel()
    except ValueError:
        return None
    return elements_of(flat[:1])[0] if flat.size and (flat == flat[0]).all() else None
