"""Inputs to run a model on."""

from collections.abc import Mapping
from typing import Any

import numpy
from onnx import GraphProto, ValueInfoProto, helper

from regraft._onnx.literals import DTYPES, PLAIN, is_number
from regraft._support.errors import Error, first_line

_DEFAULT_SIZE = 4


def draw_inputs(
    graph: GraphProto, sizes: Mapping[str, int], seed: int, file: str | None = None
) -> dict[str, Any]:
    """Those that the safetensors file lacks are drawn. Integers are 0 and 1."""
    named = {size.dim_param for given in graph.input for size in given.type.tensor_type.shape.dim}
    if unknown := sizes.keys() - named:
        raise Error(f"no input has a size named '{min(unknown)}'")
    inputs = _read(file) if file else {}
    if unknown := inputs.keys() - {given.name for given in graph.input}:
        raise Error(f"{file}: error: the model has no input '{min(unknown)}'")
    settled = inputs.keys() | {tensor.name for tensor in graph.initializer}
    generator = numpy.random.default_rng(abs(seed))
    return inputs | {
        given.name: _draw(given, sizes, generator)
        for given in graph.input
        if given.name not in settled
    }


def _read(file: str) -> dict[str, Any]:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    try:
        return load_file(file)
    except (OSError, SafetensorError, TypeError) as error:
        raise Error(f"{file}: error: cannot read the inputs: {first_line(error)}") from error


def _draw(
    given: ValueInfoProto, sizes: Mapping[str, int], generator: numpy.random.Generator
) -> Any:
    tensor = given.type.tensor_type
    if DTYPES.get(tensor.elem_type) not in PLAIN or not tensor.HasField("shape"):
        raise Error(f"the input '{given.name}' is no plain tensor of a known rank; try --inputs")
    shape = [
        size.dim_value if is_number(size) else sizes.get(size.dim_param, _DEFAULT_SIZE)
        for size in tensor.shape.dim
    ]
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    drawn = generator.normal(size=shape) if dtype.kind == "f" else generator.integers(0, 2, shape)
    return numpy.asarray(drawn, dtype)
