"""Names for a rule's variables."""

import functools
import itertools
import re
import unicodedata

from regraft._config.rule_set import RuleSet
from regraft._support.errors import Error


class Names:
    def __init__(self) -> None:
        self._taken: set[str] = set()

    def fresh(self, wish: str) -> str:
        plain = unicodedata.normalize("NFKD", wish).encode("ascii", "ignore").decode()
        stem = re.sub(r"^[\d_]+|\W", "", plain) or "x"
        options = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(1)))
        name = next(name for name in options if name not in self._taken and _is_variable(name))
        self._taken.add(name)
        return name


@functools.cache
def _is_variable(name: str) -> bool:
    """A keyword is none, and a declared name such as `world` or `strided` would match only itself.
    The engine tells, by warning that a variable is never used."""
    text = f"rule probe: aten.neg({name}) => aten.zeros([])"
    try:
        return bool(RuleSet(["probe"], texts={"probe": text}).warnings)
    except Error:
        return False
