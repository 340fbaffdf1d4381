"""Where the sizes that onnx infers can be trusted to be those that onnxruntime computes.

Any other size must stay unknown, or a wrong one would be folded into the model. So an operator
that is not named here is in doubt. Among those are Loop, which may not run at all, and the
operators on sequences, to whose elements onnx gives one size.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from onnx import FunctionProto, NodeProto, TypeProto, helper

from regraft._onnx.dialect import STANDARD_DOMAINS
from regraft._onnx.files import subgraphs
from regraft._onnx.literals import is_number

_ALWAYS = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
    Cast CastLike Ceil Celu Clip Cos Cosh Div Dropout Elu Equal Erf Exp Floor Gelu Greater
    GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max
    Mean Min Mish Mod Mul Neg Not Or Pow Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh
    Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor

    ArgMax ArgMin CumSum GlobalAveragePool GlobalLpPool GlobalMaxPool Hardmax LogSoftmax ReduceL1
    ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare Softmax TopK

    Constant ConstantOfShape DepthToSpace Expand EyeLike Flatten Gather GatherElements GatherND
    NonZero OneHot Pad Reshape ReverseSequence Scatter ScatterElements ScatterND Shape Size
    SpaceToDepth Split Tile Transpose Trilu Unsqueeze

    BatchNormalization Conv Gemm GridSample GroupNormalization GRU InstanceNormalization
    LayerNormalization LpNormalization LRN LSTM MatMul MeanVarianceNormalization RMSNormalization
    RNN RotaryEmbedding

    ConvInteger DequantizeLinear DynamicQuantizeLinear MatMulInteger QLinearConv QLinearMatMul
    QuantizeLinear Bernoulli RandomNormal RandomNormalLike RandomUniform RandomUniformLike If Scan
"""
TRUSTED = frozenset(_ALWAYS.split())
_POOLS = ("AveragePool", "MaxPool", "LpPool")
ON_IMAGES = (*_POOLS, "ConvTranspose", "Resize", "Upsample")
"""Their batch and channels are not in doubt, where those are the operand's."""
_EXACT_STEPS = 64  # a multiple of this fraction scales a size alike in f32 and f64
_EXACT_COUNT = 2**20


class Operand(NamedTuple):
    type: TypeProto
    elements: list[Any] | None
    """If it is a constant."""

    def sizes(self) -> list[int | str]:
        """Numbers and symbols. Each unknown size has a symbol of its own."""
        sizes = self.type.tensor_type.shape.dim
        return [size.dim_value if is_number(size) else size.dim_param for size in sizes]


def has_doubtful_sizes(node: NodeProto, operands: Sequence[Operand], opset: int) -> bool:
    """Of an operator of the standard domain."""
    if node.op_type in TRUSTED:
        return False
    given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    match node.op_type:
        case "Concat":  # onnxruntime ignores the other sizes of an empty part
            return any(0 in part.sizes() for part in operands)
        case "ConvTranspose":
            return _pads_itself(given) or "output_shape" in given
        case "Einsum":
            return _broadcasts(given.get("equation", b"").decode(errors="replace"), operands)
        case "PRelu":
            pairs = zip(operands[0].sizes()[::-1], operands[-1].sizes()[::-1], strict=False)
            return any(slope != 1 and (own == 1 or isinstance(own, str)) for own, slope in pairs)
        case "Range":  # in floats, the count is rounded in another precision
            bounds = [n for each in operands for n in each.elements or [] if isinstance(n, float)]
            return not all(n.is_integer() and abs(n) <= _EXACT_COUNT for n in bounds)
        case "Resize" | "Upsample":
            scales = given.get("scales") or operands[:3][-1].elements or []
            return "keep_aspect_ratio_policy" in given or any(s * _EXACT_STEPS % 1 for s in scales)
        case "Slice":  # in opset 10, onnx takes a symbolic size to stay
            steps = operands[4].elements if len(operands) > 4 else None
            return opset == 10 or any(step < 0 for step in steps or [])
        case "Squeeze":
            return has_doubtful_rank(node, operands)
    return node.op_type not in _POOLS or _may_lose_a_window(given)


def has_doubtful_rank(node: NodeProto, operands: Sequence[Operand]) -> bool:
    if node.op_type != "Squeeze":
        return False
    axes = [list(each.ints) for each in node.attribute if each.name == "axes"]
    return [] in (*axes, *(operand.elements for operand in operands[1:]))


def trusted_functions(functions: Iterable[FunctionProto]) -> set[tuple[str, str, str]]:
    """Those whose bodies are trusted whatever a call gives them, by domain, name and overload."""
    found: set[tuple[str, str, str]] = set()

    def is_trusted(node: NodeProto) -> bool:
        if node.domain not in STANDARD_DOMAINS:
            return (node.domain, node.op_type, node.overload) in found
        return node.op_type in TRUSTED and not any(subgraphs(node))

    for function in functions:
        if all(map(is_trusted, function.node)):
            found.add((function.domain, function.name, function.overload))
    return found


def _pads_itself(given: dict[str, Any]) -> bool:
    return given.get("auto_pad", b"NOTSET") not in (b"NOTSET", b"VALID")


def _may_lose_a_window(given: dict[str, Any]) -> bool:
    if _pads_itself(given):
        return bool(given.get("ceil_mode")) or any(d != 1 for d in given.get("dilations", []))
    # The last one may then start in the padding.
    windows = zip(given.get("strides", []), given.get("kernel_shape", []), strict=False)
    overshoots = any(given.get("pads", [])) or any(stride > size for stride, size in windows)
    return bool(given.get("ceil_mode")) and overshoots


def _broadcasts(equation: str, operands: Sequence[Operand]) -> bool:
    """onnx gives a label the first of its sizes, though that may be 1."""
    terms, arrow, result = equation.replace(" ", "").partition("->")
    sizes = defaultdict(set)
    for term, operand in zip(terms.split(","), operands, strict=False):
        before, _, after = term.partition("...")
        own = operand.sizes()
        labels = before + "." * (len(own) - len(before) - len(after)) + after
        for position, (label, size) in enumerate(zip(labels, own, strict=False)):
            sizes[label, len(own) - len(after) - position if label == "." else 0].add(size)
    kept = (found for (label, _), found in sizes.items() if not arrow or label in result)
    return any(len(found) > 1 for found in kept)
