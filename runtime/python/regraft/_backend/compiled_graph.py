"""What Dynamo calls in the place of its graph."""

from collections.abc import Sequence
from typing import Any

from regraft._backend.boundary import Boundary
from regraft._backend.deferred import Deferrals
from regraft._backend.executable import Executable
from regraft._backend.rerun import Call, PlainGraph
from regraft._compat.aot import Epilogue
from regraft._fx.deferral import Recipe


class CompiledGraph:
    def __init__(
        self,
        executable: Executable,
        epilogue: Epilogue,
        recipes: Sequence[Recipe],
        plain: PlainGraph,
        boundary: Boundary,
        parameters: Sequence[int],
    ) -> None:
        self._executable, self._epilogue, self._recipes = executable, epilogue, recipes
        self._plain, self._boundary = plain, boundary
        self._unwritten = [position for position in parameters if position not in plain.written]

    def __call__(self, *given: Any) -> Sequence[Any]:
        arguments = list(given)
        for position in self._boundary.copied:
            arguments[position] = given[position].clone()
        call = Call(self._plain, arguments, self._unwritten)
        results = self._epilogue(arguments, self._executable(arguments, call.is_superseded))
        later = Deferrals(self._recipes, results)
        return self._boundary.finish(given, later.hand_out(call.track(later.results)))
