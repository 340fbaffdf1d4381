from collections.abc import Callable
from pathlib import Path
from typing import Any

from regraft._terms import Node

class Module:
    def text(self) -> str: ...
    def graphs(self) -> list[str]: ...
    def nodes(self, graph: str, /) -> list[Node]: ...

class Rules:
    def __init__(
        self,
        standard_folder: Path,
        sets: list[str],
        options: dict[str, str],
        declare_operator: Callable[[str], str],
        /,
    ) -> None: ...
    def read(self, name: str, text: str | bytes, /) -> Module: ...
    def rewrite(
        self,
        module: Module,
        layout: Module | None,
        oracle: Callable[[str, list[Any]], list[str] | str | None] | None,
        /,
    ) -> tuple[dict[str, int], list[str]]: ...
    def warnings(self) -> str: ...
    def rules_at(self, stage: str, /) -> list[str]: ...
    def is_standard(self, op: str, /) -> bool: ...
