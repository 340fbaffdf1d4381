"""Breaks a rule's terms into lines, indented as `regraft fmt` would."""

from collections.abc import Sequence
from dataclasses import dataclass

WIDTH = 100


@dataclass
class Form:
    """A call or a list."""

    opening: str
    items: Sequence["Text"]
    closing: str


Text = str | Form


def prefixed(prefix: str, text: Text) -> Text:
    if isinstance(text, str):
        return prefix + text
    return Form(prefix + text.opening, text.items, text.closing)


def suffixed(text: Text, suffix: str) -> Text:
    if isinstance(text, str):
        return text + suffix
    return Form(text.opening, text.items, text.closing + suffix)


def on_one_line(text: Text) -> str:
    if isinstance(text, str):
        return text
    return text.opening + ", ".join(map(on_one_line, text.items)) + text.closing


def lines(text: Text, indent: int) -> list[str]:
    """A form that does not fit has its items on the next lines, as many on each as fit whole."""
    line = " " * indent + on_one_line(text)
    if isinstance(text, str) or len(line) <= WIDTH or not text.items:
        return [line]
    broken, may_go_on = [" " * indent + text.opening], False
    endings = [","] * (len(text.items) - 1) + [text.closing]
    for item in map(suffixed, text.items, endings):
        if may_go_on and len(longer := f"{broken[-1]} {on_one_line(item)}") <= WIDTH:
            broken[-1] = longer
        else:
            broken += (own := lines(item, indent + 2))
            may_go_on = len(own) == 1
    return broken
