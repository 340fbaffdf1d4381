"""Calls whose results' sizes onnx infers otherwise than onnxruntime computes them.

Such a size must stay unknown, or a wrong one would be folded into the model.
"""

from collections.abc import Callable
from typing import Any

from onnx import NodeProto, helper

_POOLS = ("AveragePool", "MaxPool", "LpPool")
_EXACT_STEPS = 64  # a multiple of this fraction scales a size alike in f32 and f64


def has_doubtful_sizes(node: NodeProto, elements_of: Callable[[str], list[Any] | None]) -> bool:
    """`elements_of` gives an input's elements, if it is a constant."""
    if node.op_type not in (*_POOLS, "ConvTranspose", "Resize", "Upsample", "Slice", "Squeeze"):
        return False
    given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    operands = [elements_of(name) if name else None for name in node.input]
    pads_itself = given.get("auto_pad", b"NOTSET") not in (b"NOTSET", b"VALID")
    match node.op_type:
        case "Resize" | "Upsample":
            scales = given.get("scales") or operands[:3][-1] or []
            return "keep_aspect_ratio_policy" in given or any(s * _EXACT_STEPS % 1 for s in scales)
        case "Slice":
            return len(operands) > 4 and any(step < 0 for step in operands[4] or [])
        case "Squeeze":
            return has_doubtful_rank(node, elements_of)
        case "ConvTranspose":
            return pads_itself or "output_shape" in given
    if pads_itself:
        return bool(given.get("ceil_mode")) or any(d != 1 for d in given.get("dilations", []))
    # The last window may then start in the padding.
    windows = zip(given.get("strides", []), given.get("kernel_shape", []), strict=False)
    overshoots = any(given.get("pads", [])) or any(stride > size for stride, size in windows)
    return bool(given.get("ceil_mode")) and overshoots


def has_doubtful_rank(node: NodeProto, elements_of: Callable[[str], list[Any] | None]) -> bool:
    if node.op_type != "Squeeze":
        return False
    axes = [list(each.ints) for each in node.attribute if each.name == "axes"]
    return [] in (*axes, *(elements_of(name) for name in node.input[1:] if name))
