"""What the nodes of Dynamo's and AOTAutograd's graphs tell of themselves."""

from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.fx import Graph, GraphModule, Node

from regraft._compat import private
from regraft._support.installation import PACKAGE


def rule_tags(node: Node) -> dict[str, object]:
    """What rules of the forward stage have tagged it with. Tracing passes `custom` on."""
    return dict(node.meta.get("custom", {}).get("regraft", {}))


def set_rule_tags(node: Node, tags: Mapping[str, object]) -> None:
    own = {name: tag for name, tag in tags.items() if name not in ("id", "module", "source")}
    if own != rule_tags(node):
        node.meta["custom"] = {**node.meta.get("custom", {}), "regraft": own}


def example(node: object) -> Any:
    """What Dynamo traced for it."""
    return node.meta.get("example_value") if isinstance(node, Node) else None


def placeholders(graph: GraphModule) -> list[Node]:
    return list(graph.graph.find_nodes(op="placeholder"))


def outputs(graph: GraphModule) -> list[Any]:
    returned = graph.graph.output_node().args[0]
    return list(returned) if isinstance(returned, list | tuple) else [returned]


def bodies(graph: GraphModule) -> Iterator[GraphModule]:
    """The graph and all that are nested in it."""
    return (module for module in graph.modules() if isinstance(module, GraphModule))


def module_of(graph: Graph, held: GraphModule | Mapping[str, Any]) -> GraphModule:
    """With the attributes that the graph reads. AOTAutograd would take a buffer for an input."""
    made = GraphModule(dict(held) if isinstance(held, Mapping) else held, graph)
    for name, constant in list(made.named_buffers(recurse=False)):
        delattr(made, name)
        setattr(made, name, constant)
    return made


def is_dense(value: object) -> bool:
    is_plain = isinstance(value, torch.Tensor) and not isinstance(value, DTensor)
    return is_plain and value.layout == torch.strided  # type: ignore[attr-defined]


def dense_examples(node: object) -> list[torch.Tensor]:
    """The dense tensors among what Dynamo traced for it."""
    return [value for value in private.tree_leaves(example(node)) if is_dense(value)]


def is_small_constant(tensor: torch.Tensor) -> bool:
    """Whether a graph file would list its elements."""
    simple = not private.is_fake(tensor) and not tensor.is_complex() and tensor.is_contiguous()
    return simple and tensor.numel() <= 256


def storage(node: object) -> int | None:
    """Of the tensor that the node gave when it was traced."""
    value = example(node)
    return private.storage_id(value) if is_dense(value) else None


def is_plumbing(file: str) -> bool:
    """Whether the file is PyTorch's or ours, rather than the model's."""
    return file.startswith((f"{PurePath(torch.__file__).parent}/", f"{PACKAGE}/"))
