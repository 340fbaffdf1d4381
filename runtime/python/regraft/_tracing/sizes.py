"""Makes a batch's rows and its length symbolic from the first trace, for every size from 1 up.

PyTorch's own symbols start at 2, so that its shape functions need not ask whether a size is 1.
Ours start at 1. A shape function that only asks in order to take a short cut is sent the long way,
which is right for all sizes. Any other question, as the model's own code asks, becomes a guard.
"""

from collections import defaultdict
from typing import Any

import sympy
import torch
from torch._dynamo import utils
from torch._dynamo.source import TensorProperty, TensorPropertySource, is_from_local_source
from torch._dynamo.utils import get_current_node
from torch._dynamo.variables import builder
from torch._subclasses import fake_impls
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from regraft._compat import private
from regraft._compat.functions import name_of
from regraft._tracing.overrides import instead_of, traced_call
from regraft._tracing.restarts import findings, restart

_ONES_ARE_STATIC = "a size of 1 is broadcast, or the like"


def batch_sizes(arguments: object) -> set[tuple[int, int]]:
    """Each is a dimension with its size. Tokens and sequences of vectors have a length."""
    found = set()
    for leaf in private.tree_leaves(arguments):
        if type(leaf) is torch.Tensor and leaf.layout == torch.strided and not leaf.is_nested:
            is_sequence = leaf.dim() == 3 or not (leaf.is_floating_point() or leaf.is_complex())
            found |= set(enumerate(leaf.shape[: 1 + is_sequence]))
    return found


@instead_of(builder, "_automatic_dynamic")
def _note_input(theirs: Any, tensor: Any, tx: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
    """Also of a frame after a graph break, whose activations have the sizes of the batch."""
    call = traced_call(tx)
    if call is not None and call.is_dynamic and _is_activation(tensor, source):
        least = 2 if _ONES_ARE_STATIC in findings() else 1
        own = batch_sizes(call.arguments) & set(enumerate(tensor.shape))
        for dimension, size in own | _cached_length(tensor, source):
            if size >= least:
                place = TensorPropertySource(source, TensorProperty.SIZE, dimension)
                _BatchShapeEnv.of(tx.output.shape_env).batch_sources.add(place)
    return theirs(tensor, tx, source, *args, **kwargs)


def _cached_length(tensor: Any, source: Any) -> set[tuple[int, int]]:
    """That of a layer of transformers' cache, which grows with each token."""
    is_cached = tensor.dim() == 4 and source.name.endswith((".keys", ".values"))
    return {(2, tensor.shape[2])} if is_cached else set()


def _is_activation(tensor: Any, source: Any) -> bool:
    """One whose sizes the user has marked keeps those marks."""
    return (
        type(tensor) is torch.Tensor
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and is_from_local_source(source)
        and not source.guard_source.is_unspecialized_nn_module()
        and not source.name.endswith(("._base", "._local_tensor"))
        and not any(hasattr(tensor, f"_dynamo_{kind}_indices") for kind in _MARKS)
    )


_MARKS = ("static", "dynamic", "unbacked")


@instead_of(fake_impls, "_view_has_unbacked_input")
def _view_without_guards(theirs: Any, tensor: Any, shape: Any) -> Any:
    """Of PyTorch's two ways to find a view's strides, the usual one has no long way."""
    environment = getattr(getattr(tensor, "fake_mode", None), "shape_env", None)
    is_symbolic = isinstance(environment, _BatchShapeEnv) and isinstance(
        tensor.numel(), torch.SymInt
    )
    return is_symbolic or theirs(tensor, shape)


@instead_of(SymNode, "guard_bool")
def _compare_in_cpp(theirs: Any, node: Any, file: str, line: int) -> bool:
    """Its shape functions compare plainly, as in asking whether a tensor is contiguous."""
    if file.endswith("SymInt.h") and isinstance(node.shape_env, _BatchShapeEnv):
        return bool(node.shape_env.evaluate_sym_node(node, size_oblivious=True))
    return bool(theirs(node, file, line))


@instead_of(utils, "run_node")
def _run_on_fakes(theirs: Any, tracer: Any, *args: Any) -> Any:
    try:
        return theirs(tracer, *args)
    except Exception:
        if getattr(tracer.shape_env, "has_misled", False) and _ONES_ARE_STATIC not in findings():
            restart(_ONES_ARE_STATIC)
        raise


class _BatchShapeEnv(ShapeEnv):
    batch_sources: set[Any]
    _symbols: defaultdict[int, dict[Any, sympy.Symbol]]
    """By dimension and then by size, so that the tensors of a batch share them."""
    has_misled = False
    """Whether a shape function was sent the long way, though a size is 1 now."""

    @classmethod
    def of(cls, environment: Any) -> "_BatchShapeEnv":
        if not isinstance(environment, cls):
            environment.__class__ = cls
            environment.batch_sources, environment._symbols = set(), defaultdict(dict)
        return environment  # type: ignore[no-any-return]

    def create_symbol(self, val: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        if source not in self.batch_sources:
            return super().create_symbol(val, source, *args, **kwargs)
        others, self.val_to_var = self.val_to_var, self._symbols[source.idx]
        is_new = val not in self.val_to_var
        try:
            kwargs["do_not_specialize_zero_one"] = True
            symbol = super().create_symbol(val, source, DimDynamic.DUCK, None, **kwargs)
        finally:
            self.val_to_var = others
        if is_new and symbol.is_Symbol:
            self.var_to_range[symbol] = ValueRanges(1, int_oo)
        return symbol

    def evaluate_sym_node(
        self, sym_node: Any, size_oblivious: bool = False, fallback_value: bool | None = None
    ) -> Any:
        """A shape function that has a long way gives the answer for it as the `fallback_value`."""
        question = sym_node.expr
        if sym_node.pytype is not bool or not self._may_be_one(question):
            return super().evaluate_sym_node(sym_node, fallback_value=fallback_value)
        if (size_oblivious or fallback_value is not None) and not _is_squeezing():
            usual = self._unless_one(question)
            if usual is not None and (bool(usual) == fallback_value or self._is_tie(question)):
                self.has_misled |= sym_node.hint is not None and bool(usual) != sym_node.hint
                return usual
        elif isinstance(question, sympy.Or) and self._maybe_evaluate_static(question) is None:
            # Of "it is 1 or it fits", what follows will assume the second.
            rest = sympy.Or(*(q for q in question.args if self._unless_one(q) is not sympy.false))
            if sym_node.hint is not None and self.evaluate_expr(rest):
                return sympy.true
            if sym_node.hint and private.is_tracing() and not self._suppress_guards_tls():
                restart(_ONES_ARE_STATIC)
        return super().evaluate_sym_node(sym_node, fallback_value=fallback_value)

    def _is_tie(self, question: Any) -> bool:
        """Whether a size of 1 can only make its two sides equal. Then two strides may be taken in
        either order, and either is the bound of a slice."""
        if isinstance(question, sympy.Eq | sympy.Ne):
            return True
        if not isinstance(question, sympy.Rel):
            return all(map(self._is_tie, question.args))
        bounds = (question.lhs <= question.rhs, question.lhs >= question.rhs)
        return any(self._maybe_evaluate_static(bound) is sympy.true for bound in bounds)

    def _may_be_one(self, question: Any) -> list[sympy.Symbol]:
        own = (symbol for symbols in self._symbols.values() for symbol in symbols.values())
        return [s for s in own if s in question.free_symbols and self.var_to_range[s].lower == 1]

    def _unless_one(self, question: Any) -> Any:
        """The answer, if it is the same for all larger sizes."""
        ranges = {symbol: self.var_to_range[symbol] for symbol in question.free_symbols}
        for symbol in self._may_be_one(question):
            ranges[symbol] = ValueRanges(2, max(ranges[symbol].upper, 2))
        return self._maybe_evaluate_static(question, var_to_range=tuple(ranges.items()))


def _is_squeezing() -> bool:
    """The one operator whose long way has another result."""
    return name_of(getattr(get_current_node(), "target", "")).startswith("squeeze")
