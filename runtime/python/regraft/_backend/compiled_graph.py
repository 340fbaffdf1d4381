"""What Dynamo calls in the place of its graph."""

from collections.abc import Sequence
from typing import Any

from regraft._backend.boundary import Boundary
from regraft._backend.deferred import Deferrals
from regraft._backend.executable import Executable
from regraft._backend.rerun import Call, PlainGraph
from regraft._compat.aot import Epilogue
from regraft._fx.deferral import Recipe
from regraft._model.aliases import writes_alias
from regraft._support.errors import Error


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
        self._written = {*plain.written, *boundary.copied}
        self._unwritten = [position for position in parameters if position not in plain.written]

    def __call__(self, *given: Any) -> Sequence[Any]:
        if self._written and writes_alias(given, self._written):
            return self._run_plainly(given)
        arguments = list(given)
        for position in self._boundary.copied:
            arguments[position] = given[position].clone()
        call = Call(self._plain, arguments, self._unwritten)
        results = self._epilogue(arguments, self._executable(arguments, call.is_superseded))
        later = Deferrals(self._recipes, results)
        return self._boundary.finish(given, later.hand_out(call.track(later.results)))

    def _run_plainly(self, given: Sequence[Any]) -> Sequence[Any]:
        """The step was traced for distinct inputs, and Dynamo's guards do not see views."""
        if self._boundary.copied:
            raise Error(
                "forward writes a differentiable input, and in this call two inputs share memory: "
                'pass a clone, or make the call under torch.compiler.set_stance("force_eager")'
            )
        self._plain.note("in some calls, it writes an input that another aliases")
        return self._boundary.finish(given, self._plain(given))
