"""Writes the dialect's signatures from the onnx library's newest schemas.

Usage: python -m regraft._onnx.signatures rules/dialects/onnx/signatures.ops
"""

import sys
from collections.abc import Iterator
from typing import Any

from onnx import defs

from regraft._engine import spell
from regraft._ir.terms import Word
from regraft._onnx.literals import DTYPES, attribute_term
from regraft._support.files import write_output

_KINDS = {
    "INT": "int", "INTS": "int[]", "FLOAT": "float", "FLOATS": "float[]",
    "STRING": "str", "STRINGS": "str[]", "TENSOR": "Tensor", "GRAPH": "Graph",
}  # fmt: skip
_DTYPE_ATTRIBUTES = ("to", "dtype")
# Some other schemas call themselves nondeterministic too, for their rounding or their subgraphs.
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
_OUTER = "Any[] outer=[]"
_Option = defs.OpSchema.FormalParameterOption


def dialect_text() -> str:
    newest = {schema.name: schema for schema in defs.get_all_schemas() if not schema.domain}
    lines = [
        f"# Generated from the schemas of opset {defs.onnx_opset_version()}. Do not edit.\n",
        'use "../core.ops"\n',
        *(f"type {dtype} bytes 1" for dtype in DTYPES.values() if dtype.startswith("onnx_")),
        "",
        *(_declaration(newest[name]) for name in sorted(newest) if name != "Constant"),
    ]
    return "\n".join(lines) + "\n"


def _declaration(schema: defs.OpSchema) -> str:
    parameters = [
        f"{kind} {given.name}{'=none' * kind.endswith('?')}{'=[]' * _may_be_empty(given)}"
        for given in schema.inputs
        for kind in [_kind(given)]
    ]
    if attributes := list(_attributes(schema)):
        parameters += ["*", *attributes]
    results = ", ".join(map(_kind, schema.outputs))
    results = results if len(schema.outputs) == 1 else f"({results})"
    trait = "effect(random)" if schema.name.startswith(_RANDOM) else "pure"
    trait += ", captures" * (attributes[-1:] == [_OUTER])
    return f"op onnx.{schema.name}({', '.join(parameters)}) -> {results} is {trait}"


def _may_be_empty(formal: Any) -> bool:
    return bool(formal.option == _Option.Variadic and formal.min_arity == 0)


def _kind(formal: Any) -> str:
    base = "Tensor" if all(name.startswith("tensor(") for name in formal.types) else "Any"
    return base + {_Option.Single: "", _Option.Optional: "?", _Option.Variadic: "[]"}[formal.option]


def _attributes(schema: defs.OpSchema) -> Iterator[str]:
    for name, attribute in sorted(schema.attributes.items()):
        kind = _KINDS.get(attribute.type.name)
        default = attribute_term(attribute.default_value)
        if kind == "int" and name in _DTYPE_ATTRIBUTES:
            kind, default = "Type", default and Word(DTYPES[default])
        if kind is None:
            continue
        if attribute.required:
            yield f"{kind} {name}"
        else:
            yield f"{kind}{'?' * (default is None)} {name}={spell(default)}"
    if any(attribute.type.name == "GRAPH" for attribute in schema.attributes.values()):
        yield _OUTER


if __name__ == "__main__":
    write_output(sys.argv[1], dialect_text())
