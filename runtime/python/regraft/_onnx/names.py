"""Names that a graph file can spell, and that are not taken."""

import re
from collections import Counter
from collections.abc import Iterable


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = set(taken)
        self._repeats: Counter[str] = Counter()

    def add(self, wanted: str) -> str:
        """The name, with a number if it needs one."""
        name = wanted
        while name in self.taken:
            self._repeats[wanted] += 1
            name = f"{wanted}_{self._repeats[wanted] + 1}"
        self.taken.add(name)
        return name


def value_name(name: str) -> str:
    return re.sub(r"[^\w.]+", "_", name).strip("_") or "value"


def identifier(name: str, otherwise: str) -> str:
    plain = re.sub(r"\W+", "_", name).strip("_")
    return plain if plain[:1].isalpha() else otherwise
