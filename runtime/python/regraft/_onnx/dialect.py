"""Where the inputs and attributes of an operator in one opset stand in the dialect's signature.

The dialect has each operator's newest form, so that one rule serves all opsets. What was an
attribute in an older one, as the axes of Squeeze were, is a constant operand in the dialect.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from onnx import defs

from regraft._config.rule_set import engine_of, standard_dialects
from regraft._ir.terms import Word
from regraft._onnx.literals import DTYPES, attribute_term

OTHER = "onnx.node"
"""The operator for every node that fits no signature."""
STANDARD_DOMAINS = ("", "ai.onnx")
_RENAMED = {("Pad", "value"): "constant_value", ("TopK", "k"): "K"}
# The inputs of these came in another order before that opset.
_REORDERED_IN = {"Resize": 11, "Scan": 9, "Tile": 6, "Split": 2}


class Parameter(NamedTuple):
    name: str
    kind: str
    default: Any
    """`...` if it has none."""
    by_name: bool


@dataclass(frozen=True)
class Form:
    """An operator of the dialect, with its schema in one opset."""

    schema: defs.OpSchema
    parameters: list[Parameter]
    results: list[str]
    inputs: list[Parameter]
    """Those of the parameters that are inputs in this opset."""
    attributes: dict[str, tuple[Parameter | None, Any]]
    """For each of this opset's, the parameter that stands for it, and its own default."""


@functools.cache
def form_of(op_type: str, opset: int) -> Form | None:
    declared = engine_of(standard_dialects()).declaration(f"onnx.{op_type}")
    if declared is None or opset < _REORDERED_IN.get(op_type, 0) or not defs.has(op_type, opset):
        return None
    schema = defs.get_schema(op_type, opset)
    parameters = [Parameter(*fields) for fields in declared[0]]
    inputs = [each for each in parameters if not each.by_name][: len(schema.inputs)]
    others = {each.name: each for each in parameters[len(inputs) :]}
    attributes = {}
    for name, attribute in schema.attributes.items():
        parameter = others.get(_RENAMED.get((op_type, name), name))
        default = attribute_term(attribute.default_value)
        if parameter and parameter.kind.startswith("Type") and default is not None:
            default = Word(DTYPES[default])
        attributes[name] = (parameter, default)
    return Form(schema, parameters, declared[1], inputs, attributes)
