"""Loads rule sets, and asks their layout rules where each parameter goes."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import nn

from regraft._compat.literals import to_word
from regraft._compat.signatures import declare_by_name
from regraft._config.rule_set import STANDARD_FOLDER, Declare, option_texts
from regraft._distributed.placement import padded_shape
from regraft._engine import Rules
from regraft._fx.writer import GraphWriter, Source
from regraft._ir.terms import Node, TensorType
from regraft._support.errors import Error, Unsupported

ALWAYS_APPLIED = ("device_guards", "param_dtype", "attention", "experts", "casts")
"""The sets that `regraft.compile` puts before the user's."""
_BY_AXIS = {
    "ep": "expert_parallel",
    "sp": "sequence_parallel",
    "tp": "tensor_parallel",
    "pp": "pipeline_parallel",
}


def usual_sets(axes: Iterable[str]) -> tuple[list[str], dict[str, object]]:
    """With their options, for a mesh with these axes. Narrower logits are not worth a loop."""
    parallel = [_BY_AXIS[axis] for axis in axes if axis in _BY_AXIS]
    return [*parallel, "zero3", "schedule", "fuse", "chunk"], {"min_chunk_columns": 16384}


def load_rules(
    sets: list[str], options: Mapping[str, object] | None = None, declare: Declare = declare_by_name
) -> Rules:
    rules = Rules(STANDARD_FOLDER, sets, option_texts(options), declare, {}, {}, True)
    if rules.warnings():
        warnings.warn("\n".join(warning.text for warning in rules.warnings()), stacklevel=3)
    return rules


def parameters_graph(
    parameters: Iterable[tuple[str, torch.Tensor]], device: str | None, own_parts: bool = False
) -> Source:
    """What the layout rules see. With `own_parts`, the parameters as this rank holds them."""
    writer = GraphWriter("layout", "layout")
    for name, parameter in parameters:
        if nn.parameter.is_lazy(parameter):
            raise Error(
                f"the parameter {name} has no shape yet: run the model once before compiling"
            )
        try:
            type = type_of(parameter, device)
        except Unsupported as reason:
            raise Error(f"the parameter {name} cannot be planned: {reason}") from None
        if own_parts:
            type = dataclasses.replace(type, shape=list(padded_shape(parameter)))
        writer.add_parameter(name, type, parameter.requires_grad)
    writer.add_return()
    return Source([writer])


def type_of(parameter: torch.Tensor, device: str | None) -> TensorType:
    place = to_word(torch.device(device or parameter.device)).name
    return TensorType(to_word(parameter.dtype).name, list(parameter.shape), place)


def check_placements(nodes: Sequence[Node]) -> None:
    """The step rules must have carried out what the layout rules decided."""
    gradients = {node.arguments[0].name: node for node in nodes if node.op == "grad"}
    for node in nodes:
        if node.op != "param" or "placement" not in node.tags:
            continue
        name, gradient = node.arguments[0], gradients.get(node.results[0].name)
        planned = node.tags["placement"] == "shard", "split" in node.tags
        if planned != ("rows" in node.tags, "parts" in node.tags):
            raise Error(
                f"the layout rules and the step rules disagree on whether {name} is sharded"
            )
        if gradient is not None and "averaged" not in gradient.tags:
            raise Error(f"no rule averages the gradient of {name} and tags it 'averaged'")
