"""Spells out all that tracing one of Dynamo's graphs depends on, as far as the graph holds it."""

import operator
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node

from regraft._compat import private
from regraft._fx.nodes import example, is_small_constant, rule_tags

_LITERALS = (
    *(bool, int, float, complex, str, types.NoneType, types.EllipsisType, range),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_KNOWN_HOMES = ("torch", "_operator", "math", "builtins", "regraft")
_KNOWN_NAMESPACES = ("aten", "prims", "regraft", "higher_order")


class Description:
    """Two graphs with the same text are traced alike in one process."""

    def __init__(self, graph: GraphModule, origin: Callable[[Node], Mapping[str, object]]) -> None:
        """`origin` gives what else a node's traced calls are tagged with."""
        self._origin = origin
        self._lines: list[str] = []
        self.is_closed = True
        """Whether the same holds between processes, as no code but PyTorch's and ours would run."""
        self._seen: dict[GraphModule, int] = {}
        self._add(graph)
        self.text = "\n".join(self._lines)

    def _add(self, graph: GraphModule) -> int:
        if graph in self._seen:
            return self._seen[graph]
        self._seen[graph] = len(self._seen)
        numbers = {node: number for number, node in enumerate(graph.graph.nodes)}
        for node in numbers:
            if node.op == "placeholder":
                what = type_text(example(node))
            elif node.op == "get_attr":
                what = self._term(operator.attrgetter(node.target)(graph), numbers)
            else:
                what = self._term([node.target, node.args, node.kwargs], numbers)
            tags = {**self._origin(node), **rule_tags(node)}
            self._lines.append(f"{node.op} {what} {tags}")
        self._lines.append(f"end {self._term(private.checkpoint_policy(graph), numbers)}")
        return self._seen[graph]

    def _term(self, term: Any, numbers: Mapping[Node, int]) -> str:
        match term:
            case Node():
                return f"%{numbers[term]}"
            case _ if type(term) in _LITERALS:
                return repr(term)
            case list() | tuple():
                return f"{type(term).__name__}({', '.join(self._term(t, numbers) for t in term)})"
            case dict():
                return self._term(list(term.items()), numbers)
            case slice():
                return "slice" + self._term([term.start, term.stop, term.step], numbers)
            case GraphModule():
                return f"body {self._add(term)}"
            case torch.Tensor() if is_small_constant(term):
                with private.real_tensors():
                    return f"constant {type_text(term)} {term.tolist()}"
        if name := _public_name(term):
            return name
        self.is_closed = False
        return f"object {id(term)}"


def type_text(value: object) -> str:
    if not isinstance(value, torch.Tensor):
        return f"{type(value).__name__} {value}"
    with private.as_plain_tensors():
        layout = (value.stride(), value.storage_offset()) if value.layout == torch.strided else ()
        flags = value.requires_grad, value.is_leaf, value.is_conj(), value.is_neg()
        return f"{value.dtype} {value.device} {tuple(value.shape)} {value.layout} {layout} {flags}"


def _public_name(function: Any) -> str | None:
    """Of one of PyTorch's functions or ours, if that name stands for nothing else."""
    if isinstance(function, private.HigherOrderOperator):
        return f"higher_order.{function.name()}"
    if private.is_operator(function):
        return str(function) if str(function).partition(".")[0] in _KNOWN_NAMESPACES else None
    is_method = isinstance(function, types.MethodDescriptorType | types.WrapperDescriptorType)
    home = getattr(function.__objclass__ if is_method else function, "__module__", None) or ""
    if isinstance(function, types.FunctionType):  # a wrapper takes the names of what it wraps
        home = function.__globals__.get("__name__", "")
        if not all(_is_known(cell.cell_contents) for cell in function.__closure__ or ()):
            return None
    elif not (is_method or isinstance(function, types.BuiltinFunctionType)):
        return None
    known = home.partition(".")[0] in _KNOWN_HOMES
    return f"{home} {function.__qualname__} {function.__name__}" if known else None


def _is_known(value: object) -> bool:
    return type(value) in _LITERALS or _public_name(value) is not None
