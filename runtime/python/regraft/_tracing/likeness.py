"""Which modules of a model repeat each other, and where they differ."""

import functools
import types
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from regraft._compat import private

STRUCTURE = "the structure"
"""A difference in classes, tensors or the names of attributes."""

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
_PLAIN = (bool, int, float, str, bytes, torch.dtype, torch.device)
_EMPTY = vars(nn.Module())
_TABLES = ("_modules", "_parameters", "_buffers")


def repeated_blocks(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost items of containers that have a sibling with the same class and shapes."""
    children = dict(module.named_children())
    forms = {k: _form(child) for k, child in children.items() if isinstance(module, _CONTAINERS)}
    counts = Counter(forms.values())
    for name, child in children.items():
        if name in forms and counts[forms[name]] > 1 and not isinstance(child, nn.ModuleList):
            yield path + name, child
        else:
            yield from repeated_blocks(child, f"{path}{name}.")


def _form(module: nn.Module) -> object:
    with private.as_plain_tensors():
        return type(module), *((name, p.shape) for name, p in private.named_parameters(module))


class Comparison:
    """Of two modules, and of all below them that they do not share. Dynamo's guard of a twin makes
    one at each call."""

    def __init__(self, first: nn.Module, second: nn.Module) -> None:
        self.differences: set[str] = set()
        """The names of attributes."""
        self.modules: list[tuple[nn.Module, nn.Module]] = []
        self.parameters: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.buffers: list[tuple[torch.Tensor, tuple[str, ...]]] = []
        """Each of the first's, with the way to the second's."""
        with private.as_plain_tensors():
            self._compare(first, second, ())

    def _compare(self, first: Any, second: Any, way: tuple[str, ...]) -> None:
        if type(first) is not type(second) or vars(first).keys() != vars(second).keys():
            self.differences.add(STRUCTURE)
            return
        self.modules.append((first, second))
        others = vars(second)
        for name, own in vars(first).items():
            other = others[name]
            if own is other or (isinstance(own, dict) and not own and other == {}):
                continue
            if name not in _TABLES:
                if name != "_regraft_names" and not _alike(own, other, (first, second)):
                    self.differences.add(name)
            elif list(own) != list(other):
                self.differences.add(STRUCTURE)
            else:
                for key, item in own.items():
                    self._compare_item(name, item, other[key], (*way, key))

    def _compare_item(self, table: str, own: Any, other: Any, way: tuple[str, ...]) -> None:
        if own is None or other is None:
            self.differences.update([STRUCTURE] * (own is not other))
        elif table == "_modules":
            if own is not other:
                self._compare(own, other, way)
        elif _layout(own) != _layout(other):
            self.differences.add(STRUCTURE)
        elif table == "_parameters":
            self.parameters.append((own, other))
        else:
            self.buffers.append((own, way))


def _layout(tensor: torch.Tensor) -> object:
    if isinstance(tensor, DTensor):
        return type(tensor), tensor.requires_grad, private.placing_of(tensor)
    strides = tensor.stride() if tensor.layout == torch.strided else tensor.layout
    return type(tensor), tensor.requires_grad, tensor.dtype, tensor.device, tensor.shape, strides


def _alike(own: Any, other: Any, owners: tuple[nn.Module, nn.Module]) -> bool:
    if own is other:
        return True
    if type(own) is not type(other):
        return False
    if isinstance(own, _PLAIN):
        return repr(own) == repr(other)
    if type(own) is set:
        return bool(own == other)
    if isinstance(own, dict) and type(own).__module__ in ("builtins", "collections"):
        return _alike(list(own.items()), list(other.items()), owners)
    if type(own) in (list, tuple, torch.Size):
        pairs = zip(own, other, strict=True)
        return len(own) == len(other) and all(_alike(*pair, owners) for pair in pairs)
    if type(own) is functools.partial:
        first, second = ([each.func, each.args, each.keywords] for each in (own, other))
        return _alike(first, second, owners)
    if isinstance(own, nn.Module):  # an empty one stands for a function
        return all(_alike(vars(each), _EMPTY, owners) for each in (own, other))
    if type(own) is types.MethodType and own.__func__ is other.__func__:
        is_own = own.__self__ is owners[0] and other.__self__ is owners[1]
        return is_own or own.__self__ is other.__self__
    return False
