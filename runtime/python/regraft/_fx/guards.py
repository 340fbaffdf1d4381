"""Carries the device guards that must stay past AOTAutograd, which would erase them.

While it traces, each guard notes its device on the nodes that are recorded inside it. That holds
for nested bodies and for a custom backward too, and a recomputed node keeps its note.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from torch.fx import Graph, GraphModule, Node

from regraft._compat import private
from regraft._support.errors import Unsupported

_DEVICE = "regraft_device"


def device_of(node: Node) -> int | None:
    """The index of the innermost guard around a traced node."""
    return node.meta.get(_DEVICE)


def has_guards(bodies: Sequence[GraphModule]) -> bool:
    """Whether any of them changes the device."""
    nodes = (node for body in bodies for node in body.graph.nodes)
    return any(node.target in private.GUARDS and node.args != (-1,) for node in nodes)


@contextlib.contextmanager
def noting_devices(bodies: Sequence[GraphModule]) -> Iterator[None]:
    """Edits Dynamo's graphs, which are then traced inside this block."""
    regions = _Regions()
    for body in bodies:
        for enter, restore in guard_pairs(body.graph):
            enter.target = regions.entering(enter.target, restore.target)
            restore.target = regions.leaving()
        body.recompile()
    try:
        yield
    finally:
        regions.close_all()


def guard_pairs(graph: Graph) -> list[tuple[Node, Node]]:
    """Raises `Unsupported` unless they nest."""
    pairs, open_guards = [], []
    for node in graph.nodes:
        if node.target in private.GUARDS:
            open_guards.append(node)
        elif node.target in private.GUARDS.values():
            if (
                not open_guards
                or node.args != (enter := open_guards.pop(),)
                or len(enter.users) > 1
            ):
                raise Unsupported("its device guards are not restored in their order")
            pairs.append((enter, node))
    if open_guards:
        raise Unsupported("a device guard is restored outside its graph")
    return pairs


class _Regions:
    """The real guards run too, as a fake tensor on `cuda` takes the current device."""

    def __init__(self) -> None:
        self._open: list[Callable[[], None]] = []

    def entering(self, exchange: object, restore: object) -> Callable[[int], None]:
        assert callable(exchange)
        assert callable(restore)

        def enter_guard(index: int) -> None:
            graph = private.graph_being_traced()
            start = None if graph is None else next(reversed(graph.nodes), None)
            before = exchange(index)

            def close() -> None:
                restore(before)
                for node in reversed(graph.nodes) if graph is not None and index >= 0 else ():
                    if node is start:
                        break
                    node.meta.setdefault(_DEVICE, index)

            self._open.append(close)

        return enter_guard

    def leaving(self) -> Callable[[None], None]:
        def leave_guard(guard: None) -> None:
            self._open.pop()()

        return leave_guard

    def close_all(self) -> None:
        while self._open:
            self._open.pop()()
