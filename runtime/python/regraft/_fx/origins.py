"""Where in the model a traced call comes from."""

import functools
import re
from collections.abc import Mapping
from pathlib import PurePath

from torch.fx import Node

from regraft._compat import private
from regraft._fx.nodes import is_plumbing


class Origins:
    def __init__(self, modules: Mapping[int, str]) -> None:
        """The modules' names are by their ids."""
        self._modules = modules
        self._known: dict[Node, Mapping[str, str]] = {}

    def __call__(self, node: Node) -> Mapping[str, str]:
        """The tags `module` and `source`."""
        if node not in self._known:
            names = [self._modules[i] for i in private.module_ids(node) if i in self._modules]
            source = _source(node.meta.get("stack_trace") or "")
            self._known[node] = {"module": names[-1] if names else "", "source": source}
        return self._known[node]


@functools.lru_cache(1024)
def _source(stack_trace: str) -> str:
    frames = reversed(re.findall(r'File "([^"]+)", line (\d+)', stack_trace))
    return next((f"{PurePath(f).name}:{line}" for f, line in frames if not is_plumbing(f)), "")
