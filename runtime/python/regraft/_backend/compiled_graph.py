"""What Dynamo calls in the place of its graph."""

from collections.abc import Callable, Sequence
from typing import Any

from regraft._backend.boundary import Boundary
from regraft._backend.executable import Executable
from regraft._backend.rerun import Call, PlainGraph
from regraft._compat import private
from regraft._distributed.placement import local_parts


class CompiledGraph:
    def __init__(
        self,
        compiled: Callable[..., Any],
        executable: Executable,
        plain: PlainGraph,
        boundary: Boundary,
        parameters: Sequence[int],
    ) -> None:
        """`compiled` is AOTAutograd's function, which runs the executable."""
        self._compiled, self._executable = compiled, executable
        self._plain, self._boundary, self._parameters = plain, boundary, parameters
        self._unwritten = [position for position in parameters if position not in plain.written]

    def __call__(self, *given: Any) -> Sequence[Any]:
        arguments = list(given)
        for position in self._boundary.copied:
            arguments[position] = given[position].clone()
        call = self._begin(arguments) if self._plain.upstream else None
        with private.as_plain_tensors():
            parts = local_parts([given[position] for position in self._parameters])
        for position, part in zip(self._parameters, parts, strict=True):
            arguments[position] = part
        results = self._compiled(*arguments)
        if call is not None:
            results = call.track(results, self._executable.expect)
        return self._boundary.finish(given, results)

    def _begin(self, arguments: Sequence[Any]) -> Call:
        written = self._plain.written
        before = [given.clone() if i in written else given for i, given in enumerate(arguments)]
        return Call(self._plain, before, self._unwritten)
