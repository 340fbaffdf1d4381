"""Results that are computed when they are first read.

Such a tensor has its shape and its place in autograd's graph from the start, but no memory. Its
class sees the first read, gives it its elements, and then makes it a plain tensor. Until then it
alone holds what it will be computed from, so that goes with it.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks
from torch.fx import GraphModule

from regraft._compat import private
from regraft._compat.hollow import hollow_like, keeps_graph, without_dispatch_modes
from regraft._fx.deferral import Recipe

_UNREAD = (
    "this result of a compiled model is computed at its first read, and this code has gone around "
    "that: call .contiguous() on it first, or compile without the set chunk"
)
_SECOND_BACKWARD = (
    "backward goes through the model's call a second time, after what that has saved was freed: "
    "pass retain_graph=True to the first backward, or add the losses up"
)
_PROPERTIES = ("shape", "ndim", "dtype", "device", "requires_grad", "is_cuda", "is_cpu", "layout")
_METHODS = ("size", "dim", "numel", "is_floating_point", "element_size", "__len__")
_NO_READS = {getattr(torch.Tensor, name).__get__ for name in _PROPERTIES}
_NO_READS |= {getattr(torch.Tensor, name) for name in _METHODS} | {torch.is_floating_point}


@contextlib.contextmanager
def _recording() -> Iterator[None]:
    """Apart from what the reader has entered, such as a checkpoint that counts what is saved."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        private.without_autocast(),
        without_dispatch_modes(),
        saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
    ):
        yield


class _History:
    """What the autograd node of one deferred result knows."""

    def __init__(self, compute: GraphModule) -> None:
        self._compute, self._is_over = compute, False
        self._operands: list[Any] = []
        self._edge: GradientEdge | None = None

    def read(self, operands: Sequence[Any]) -> torch.Tensor:
        self._operands = list(operands)
        value = self._run()
        if self._is_over:
            self._operands, self._edge = [], None
        return value.detach()

    def _run(self) -> torch.Tensor:
        with _recording():
            value: torch.Tensor = self._compute.forward(*self._operands)
            self._edge = get_gradient_edge(value)
        return value

    def gradients(self, tangent: torch.Tensor | None, is_written: bool) -> list[Any]:
        """A write may have reached what the last step has saved."""
        found = {}
        if tangent is not None:
            if self._is_over:
                raise RuntimeError(_SECOND_BACKWARD)
            if is_written:
                self._run()
            leaves = [x for x in self._operands if isinstance(x, torch.Tensor) and x.requires_grad]
            assert self._edge is not None
            made = torch.autograd.grad([self._edge], leaves, [tangent], retain_graph=True)
            found = dict(zip(map(id, leaves), made, strict=True))
        gradients = [found.get(id(operand)) for operand in self._operands]
        if not keeps_graph():
            self._operands, self._edge, self._is_over = [], None, True
        return gradients


class _Later(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, history: _History, hollow: list[torch.Tensor], *operands: Any) -> Any:
        context.history, context.alias, context.count = history, hollow[0].detach(), len(operands)
        context.set_materialize_grads(False)
        return hollow[0]

    @staticmethod
    @private.never_compiled
    def backward(context: Any, tangent: torch.Tensor | None) -> Any:
        gradients = context.history.gradients(tangent, private.version(context.alias) > 0)
        return None, None, *(gradients or [None] * context.count)


class Deferred(torch.Tensor):
    """A result of a compiled model that nothing has read yet."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, function: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function in _NO_READS:
            with private.as_plain_tensors():
                return function(*args, **(kwargs or {}))
        for tensor in private.tree_leaves((args, kwargs)):
            if type(tensor) is Deferred:
                history, operands = vars(tensor)["_regraft_recipe"]
                value = history.read(operands)
                del vars(tensor)["_regraft_recipe"]
                tensor.__class__ = torch.Tensor  # type: ignore[assignment]
                tensor.data = value
        return function(*args, **(kwargs or {}))


class Deferrals:
    """Of one call."""

    def __init__(self, recipes: Sequence[Recipe], computed: Sequence[Any]) -> None:
        self.results = list(computed[: recipes[0].operands[0]] if recipes else computed)
        """With a hollow tensor in each one's place."""
        self._pending = {}
        for recipe in recipes:
            operands, history = [computed[i] for i in recipe.operands], _History(recipe.compute)
            like = recipe.compute.forward(*map(_on_meta, operands))
            tensors = [x for x in operands if isinstance(x, torch.Tensor)]
            device = max(tensors, key=torch.Tensor.dim).device
            made = _Later.apply(history, [hollow_like(like, device, _UNREAD)], *operands)
            self.results.insert(recipe.position, made)
            self._pending[recipe.position] = history, list(map(_leaf, operands))

    def hand_out(self, results: Sequence[Any]) -> Sequence[Any]:
        """Those that the caller gets, which may be aliases of ours."""
        for position, pending in self._pending.items():
            vars(results[position])["_regraft_recipe"] = pending
            results[position].__class__ = Deferred
        return results


def _on_meta(x: Any) -> Any:
    return torch.empty_like(x, device="meta") if isinstance(x, torch.Tensor) else x


def _leaf(x: Any) -> Any:
    return x.detach().requires_grad_(x.requires_grad) if isinstance(x, torch.Tensor) else x
