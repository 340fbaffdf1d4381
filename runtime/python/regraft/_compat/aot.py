"""AOTAutograd as a tracer: it gives forward and backward, and none of it runs in a step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch._functorch.config
import torch._inductor.config
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import exceptions_allowed_to_be_fallback
from torch._functorch._aot_autograd.descriptors import DummyAOTOutput, TangentAOTInput
from torch._functorch._aot_autograd.runtime_wrappers import NoopAliasHandler, make_output_handler
from torch._functorch.partitioners import default_partition
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from regraft._compat.private import RestartAnalysis, tree_leaves
from regraft._support.errors import Error, Unsupported, first_line

__all__ = ["default_partition"]

Partition = Callable[..., tuple[GraphModule, GraphModule]]


@dataclass(frozen=True)
class Epilogue:
    """Forward's outputs are the new values of the inputs that Dynamo's graph writes, then that
    graph's results, and then the bases of those that are views."""

    written: Sequence[int] = ()
    """The positions of those inputs."""
    grad_mode: bool | None = None
    """As the graph leaves it, if it changes that."""
    views: Sequence[Callable[..., Any]] = ()
    """What makes each result, if any is a view."""
    positions: Sequence[int] | None = None
    """Of the inputs that AOTAutograd was given, if it was not given all."""

    def __call__(self, inputs: Sequence[Any], outputs: list[Any]) -> list[Any]:
        for position, new in zip(self.written, outputs, strict=False):
            inputs[position].detach().copy_(new.detach())
        results = rest = outputs[len(self.written) :]
        if self.views:
            given = inputs if self.positions is None else [inputs[i] for i in self.positions]
            results = [make(given, rest, own) for make, own in zip(self.views, rest, strict=False)]
        if self.grad_mode is not None:
            torch.set_grad_enabled(self.grad_mode)
        return results


def _epilogue(metadata: Any) -> Epilogue:
    written = tuple(metadata.mutated_inp_runtime_indices)
    if any(metadata.input_info[position].mutates_metadata for position in written):
        raise Unsupported("it changes the shape or the strides of an input")
    views = [make_output_handler(output, metadata, False) for output in metadata.output_info]
    is_plain = all(isinstance(view, NoopAliasHandler) for view in views)
    return Epilogue(written, metadata.grad_enabled_mutation, () if is_plain else views)


@dataclass
class Halves:
    """Forward gives `output_count` outputs and then what backward takes before its tangents."""

    forward: GraphModule
    epilogue: Epilogue = Epilogue()
    backward: GraphModule | None = None
    output_count: int | None = None
    differentiable: Sequence[int] = ()
    """For each tangent, the position of its output."""


class _Traced(Exception):
    pass


def differentiate(graph: GraphModule, inputs: Sequence[object], partition: Partition) -> Halves:
    """AOTAutograd's cache knows nothing of rule files, we reuse no saved buffer, and a graph's
    inputs cannot be generators. Backward has forward's dtypes, not autocast's."""
    off = ("enable_autograd_cache", "donated_buffer", "graphsafe_rng_functionalization")
    changed = dict.fromkeys(off, False) | {"backward_pass_autocast": "off"}
    inductor, training, partitioning = torch._inductor.config, list[Any](), list[object]()

    # Unused draws must reach the partitioner, whose backward would keep a copy of them in turn.
    @inductor.patch(fallback_random=False)
    def split(joint: GraphModule, given: Any, *, num_fwd_outputs: int, **options: Any) -> Any:
        returned = joint.graph.output_node().meta["desc"]
        taken = (node.meta["desc"] for node in joint.graph.find_nodes(op="placeholder"))
        positions = [returned.index(t.output) for t in taken if isinstance(t, TangentAOTInput)]
        partitioning.append(joint)
        forward, backward = partition(joint, given, num_fwd_outputs=num_fwd_outputs, **options)
        training.extend((backward, num_fwd_outputs, positions))
        return forward, backward

    def stop(forward: GraphModule, examples: object) -> NoReturn:
        raise _Traced(forward, _epilogue(torch._guards.TracingContext.get().fw_metadata))

    plain = inductor.patch(fallback_random=True, enable_auto_functionalized_v2=False)
    with torch._functorch.config.patch(changed), plain:
        try:
            aot_autograd(fw_compiler=stop, partition_fn=split)(graph, inputs)
        except _Traced as traced:
            return Halves(*traced.args, *training)
        except (RestartAnalysis, Error):
            raise
        except (*exceptions_allowed_to_be_fallback, RuntimeError) as error:
            if partitioning and not isinstance(error, GuardOnDataDependentSymNode):
                raise
            # If the model is at fault, it raises where it would have, once it runs uncompiled.
            raise Unsupported(
                f"AOTAutograd cannot trace it ({type(error).__name__}: {first_line(error)})"
            ) from error
    raise Unsupported("AOTAutograd gave no graph")


def settings() -> dict[str, object]:
    """Those that can change what `differentiate` gives."""
    return torch._functorch.config.save_config_portable()


def tangents_of(backward: GraphModule) -> list[Node]:
    return [n for n in backward.graph.find_nodes(op="placeholder") if n.name.startswith("tangents")]


def with_first_outputs(joint: GraphModule, nodes: Sequence[Node]) -> None:
    """Makes them outputs of forward, before the others."""
    output = joint.graph.output_node()
    output.args = ([*nodes, *tree_leaves(output.args, lambda x: x is None)],)
    output.meta["desc"] = [*(DummyAOTOutput(i) for i in range(len(nodes))), *output.meta["desc"]]


def is_of_forward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_forward"
