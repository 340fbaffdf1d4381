"""Runs the two functions on fake tensors with symbolic sizes, as a model's stage would see them."""

import contextlib
import math
import operator
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch.fx import GraphModule, Node
from torch.overrides import TorchFunctionMode

from regraft._compat import fakes, private
from regraft._compat.literals import to_literal, to_word
from regraft._compat.signatures import default_of, operator_name
from regraft._draft.examples import Examples, Function, Operand
from regraft._draft.traces import Body, Call, Dimension, Formula, Input, Result, Trace, needed_by
from regraft._fx.nodes import is_plumbing, is_small_constant, outputs, placeholders
from regraft._ir.terms import TensorType
from regraft._support.errors import Error, Unsupported, first_line

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_MOST_CALLS = 200
_LAYOUT_QUESTIONS = ("stride", "storage_offset", "is_contiguous", "dim_order")


class Misfit(Error):
    """A function fails on these examples, and might not on others."""


class Tracer:
    """For one set of examples. The numbers that `symbolic` names are traced as symbols.

    PyTorch's calls take no symbolic float. So each is handed over as a number that no other is, by
    which it is found again in the graph. With `exact`, it is taken to be its example."""

    def __init__(
        self, examples: Examples, stage: str, symbolic: Sequence[str] = (), exact: bool = False
    ) -> None:
        self._examples, self._stage, self._exact = examples, stage, exact
        self._sizes = fakes.SymbolicSizes()
        self._origins: dict[sympy.Basic, Dimension | Input] = {}
        self._branches: list[sympy.Basic] = []
        self._floats: dict[sympy.Basic, float] = {}
        self._measured: set[str | None] = set()
        """The inputs whose sizes were read, and None for any other tensor."""
        self._inputs = {
            name: self._tensor(name, example)
            if isinstance(example, Operand)
            else self._named(self._sizes.number(example), Input(name))
            for name, example in examples.items()
            if isinstance(example, Operand) or name in symbolic
        }

    def trace(self, pattern: Function, replacement: Function) -> Trace:
        graphs = {function: self._graph(function) for function in (pattern, replacement)}
        before, after = (self._body(function, graph) for function, graph in graphs.items())
        constants = [origin for s, origin in self._origins.items() if self._sizes.is_constant(s)]
        guards = self._sizes.guards() if self._measured - set(self._inputs) else []
        equal = [g.args for g in guards if g.is_Equality and all(a.is_Symbol for a in g.args)]
        mismatch = _mismatch(*map(_results, graphs.values()))
        facts = self._branches, constants, equal, bool(self._measured), bool(self._floats), mismatch
        return Trace(self._examples, before, after, self._origins, *facts)

    def _graph(self, function: Function) -> GraphModule:
        with _blaming(function), fakes.quietly():
            graph = self._sizes.trace(self._watched(function), list(self._inputs.values()))
            if len(graph.graph.nodes) > 5 * _MOST_CALLS:
                raise Error(f"the {function.role} makes over {_MOST_CALLS} calls")
            _drop_unused_numbers(graph)
            if self._stage == "step":
                inputs = [v for v in self._inputs.values() if not isinstance(v, torch.SymFloat)]
                graph = self._sizes.lower(graph, inputs)
        return graph

    def _named(self, number: Any, origin: Dimension | Input) -> Any:
        self._origins[fakes.expression_of(number)] = origin
        return number

    def _tensor(self, name: str, example: Operand) -> torch.Tensor:
        rank = len(example.shape)
        shape = [
            size if size < 2 else self._named(self._sizes.size(size), Dimension(name, d, rank))
            for d, size in enumerate(example.shape)
        ]
        strides, step = [1] * rank, 1
        for d in reversed(example.order or range(rank)):
            strides[d], step = step, step * shape[d]
        with self._sizes.mode:
            made = torch.empty_strided(shape, strides, dtype=example.dtype, device=example.device)
        return made.requires_grad_(example.learns and made.is_floating_point())

    def _watched(self, function: Function) -> Callable[..., list[Any]]:
        def run(*inputs: object) -> list[Any]:
            given = dict(zip(self._inputs, inputs, strict=True))
            tensors = {name: x for name, x in given.items() if isinstance(x, torch.Tensor)}
            versions = {name: private.version(x) for name, x in tensors.items()}
            watch = _Watch(function.role, self._sizes, self._branches, self._stand_in)
            with watch, mock.patch.object(math, "sqrt", _sqrt):
                results = private.tree_leaves(function(self._examples | given))
                watch.note_branches()
            names = {id(x): name for name, x in tensors.items()}
            self._measured |= {names.get(id(x)) for x in watch.measured}
            for name in (
                name for name, x in tensors.items() if private.version(x) > versions[name]
            ):
                raise Error(
                    f"the {function.role} writes its argument '{name}' in place, "
                    "but a rule replaces values: compute a new tensor"
                )
            if not results or not all(isinstance(result, torch.Tensor) for result in results):
                raise Error(f"the {function.role} must return a tensor, or a tuple of tensors")
            return [watch.checked(result) for result in results]

        return run

    def _stand_in(self, number: torch.SymFloat) -> float:
        example, count = fakes.example_of(number), len(self._floats) + 1
        if self._exact:
            self._branches.append(sympy.Eq(fakes.expression_of(number), example, evaluate=False))
            return float(example)
        own = example / (1 + count / 97) if example and math.isfinite(example) else count / 9973
        return self._floats.setdefault(fakes.expression_of(number), own)

    def _body(self, function: Function, graph: GraphModule) -> Body:
        names = [name for name, v in self._inputs.items() if not isinstance(v, torch.SymFloat)]
        values: dict[Node, Any] = dict(zip(placeholders(graph), map(Input, names), strict=True))
        calls = []
        with _blaming(function):
            for node in graph.graph.nodes:
                if isinstance(traced := node.meta.get("val"), _SYMBOLIC):
                    values[node] = _formula(traced)
                elif node.target is operator.getitem:
                    values[node] = Result(values[node.all_input_nodes[0]].call, node.args[1])
                elif node.op in ("call_function", "get_attr"):
                    calls.append(self._call(graph, node, values))
                    values[node] = Result(calls[-1])
        results = [values[node] for node in outputs(graph)]
        needed = {value.call for value in needed_by(results) if isinstance(value, Result)}
        for op in (call.op for call in calls if call not in needed):
            if op is not None and private.schema(op).is_mutable:
                raise Error(
                    f"the {function.role} writes through a view with {operator_name(op)}, "
                    "which a rule cannot follow: compute a new tensor, or draft for the step stage"
                )
        if len(needed) > _MOST_CALLS:
            raise Error(f"the {function.role} makes over {_MOST_CALLS} calls")
        return Body([call for call in calls if call in needed], results)

    def _call(self, graph: GraphModule, node: Node, values: Mapping[Node, Any]) -> Call:
        if node.op == "get_attr":
            held = operator.attrgetter(str(node.target))(graph)
            if not isinstance(held, torch.Tensor) or not is_small_constant(held):
                raise Unsupported("it holds a nested graph or a large constant")
            return Call(None, {"elements": held.flatten().tolist()}, [_type(held)])
        if not isinstance(op := node.target, private.Operator):
            raise Unsupported(f"{getattr(op, '__name__', op)} is no operator")
        floats = {number: expression for expression, number in self._floats.items()}

        def term(given: object) -> Any:
            if isinstance(given, list | tuple):
                return list(map(term, given))
            if isinstance(given, float) and given in floats:
                return Formula(floats[given], is_float=True)
            return values[given] if isinstance(given, Node) else to_literal(given)

        formal = private.schema(op).arguments
        given = dict(zip((p.name for p in formal), node.args, strict=False)) | node.kwargs
        arguments = {p.name: term(given.get(p.name, default_of(p))) for p in formal}
        for p in formal:  # a schema such as `int[2] stride` lets one number stand for a list
            if (length := private.fixed_length(p)) and not isinstance(
                arguments[p.name], list | None
            ):
                arguments[p.name] = [arguments[p.name]] * length
        traced = node.meta.get("val")
        is_single = not isinstance(traced, list | tuple)
        return Call(op, arguments, list(map(_type, private.tree_leaves(traced))), is_single)


class _Watch(TorchFunctionMode):
    """Sees each of PyTorch's calls. What is asked of sizes between two is the function's own."""

    def __init__(
        self,
        role: str,
        sizes: fakes.SymbolicSizes,
        branches: list[sympy.Basic],
        stand_in: Callable[[torch.SymFloat], float],
    ) -> None:
        super().__init__()
        self._role, self._sizes, self._branches, self._stand_in = role, sizes, branches, stand_in
        self._seen = len(sizes.answers())
        self.measured: list[object] = []

    def note_branches(self) -> None:
        self._branches += self._sizes.answers()[self._seen :]

    def checked(self, argument: object) -> object:
        if isinstance(argument, torch.Tensor) and not private.is_fake(argument):
            raise Error(
                f"the {self._role} uses a tensor that is none of its arguments: "
                "make it a parameter of both functions"
            )
        return self._stand_in(argument) if isinstance(argument, torch.SymFloat) else argument

    def __torch_function__(
        self, function: Any, classes: object, args: Any = (), kwargs: Any = None
    ) -> object:
        self.note_branches()
        if (name := getattr(function, "__name__", "")) in _LAYOUT_QUESTIONS:
            raise Error(
                f"the {self._role} asks for a tensor's {name}(), but a draft holds for all "
                "layouts: write this rule by hand, with strides(x) or contiguous(x)"
            )
        try:
            args, kwargs = private.tree_map(self.checked, (args, kwargs or {}))
            result = function(*args, **kwargs)
            if type(result) in (torch.Size, torch.SymInt, int):
                self.measured += args[:1]
            return result
        finally:
            self._seen = len(self._sizes.answers())


def _sqrt(number: Any, plain: Callable[[float], float] = math.sqrt) -> Any:
    """`math.sqrt` would take a size for its example."""
    return torch.sym_sqrt(number) if isinstance(number, _SYMBOLIC) else plain(number)


@contextlib.contextmanager
def _blaming(function: Function) -> Iterator[None]:
    """Says what went wrong, at the function's own line."""
    try:
        yield
    except Exception as error:  # the user's code may raise anything
        kind, role = Error, function.role
        if isinstance(error, Error):
            reason = str(error)
        elif isinstance(error, fakes.NEEDS_ELEMENTS):
            reason = (
                f"the {role} depends on what a tensor holds, in a branch, a number or a shape, "
                "but a rule sees only types: use torch.where"
            )
        elif isinstance(error, Unsupported):
            reason = f"the {role} cannot stand in a rule: {error}"
        else:
            kind = Misfit
            reason = (
                f"the {role} fails on the examples: {type(error).__name__}: {first_line(error)}"
            )
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if not is_plumbing(f.filename) and not _is_python(f.filename)]
        place = f"{own[-1].filename}:{own[-1].lineno}: error: " if own else ""
        raise kind(place + reason) from error


def _is_python(file: str) -> bool:
    return file == contextlib.__file__ or file.startswith("<eval_with_key>")


def _drop_unused_numbers(graph: GraphModule) -> None:
    """Among them are all floats, since calls have got stand-ins."""
    for node in reversed(graph.graph.nodes):
        kinds = torch.SymFloat if node.op == "placeholder" else _SYMBOLIC
        if not node.users and isinstance(node.meta.get("val"), kinds):
            graph.graph.erase_node(node)
    graph.recompile()


def _formula(number: Any) -> Any:
    if not isinstance(number, _SYMBOLIC):
        return number
    return Formula(fakes.expression_of(number), isinstance(number, torch.SymFloat))


def _type(value: object) -> TensorType | None:
    if not isinstance(value, torch.Tensor):
        return None
    shape = list(map(_formula, value.shape))
    return TensorType(to_word(value.dtype).name, shape, to_word(value.device).name)


def _results(graph: GraphModule) -> list[str]:
    """Their types on the examples."""

    def shown(x: torch.Tensor) -> str:
        shape = [size if isinstance(size, int) else fakes.example_of(size) for size in x.shape]
        return f"{to_word(x.dtype).name}{shape}" + ("" if x.is_cpu else f"@{x.device}")

    return [shown(node.meta["val"]) for node in outputs(graph)]


def _mismatch(before: list[str], after: list[str]) -> str:
    if before == after:
        return ""
    return f"the pattern gives {' and '.join(before)}, but the replacement {' and '.join(after)}"
