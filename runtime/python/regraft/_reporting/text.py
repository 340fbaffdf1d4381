"""A report on one screen."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from regraft._engine import size_text
from regraft._reporting.course import KINDS, family
from regraft._reporting.figures import Figures

_WIDTH, _NAME, _MOST_LINES = 100, 46, 3

Row = tuple[str, str, str]
"""A name, and the planned and the measured figure."""


def screen(told: Figures, advice: Sequence[str]) -> str:
    lines = [heading(told)]
    if told.planned is None and told.model:
        lines.append("No training step has run a graph yet.")
    if told.precomputed_bytes:
        lines.append(f"{size_text(told.precomputed_bytes)} are precomputed, beside the weights.")
    lines += _table(memory_rows(told, _MOST_LINES)) + _table(time_rows(told))
    for title, items in sections(told, advice, _MOST_LINES):
        lines += ["", title] + [f"  {textwrap.shorten(item, 2 * _WIDTH)}" for item in items]
    return _wrapped(lines)


def memory_screen(told: Figures, advice: Sequence[str]) -> str:
    return _wrapped([heading(told), *_table(memory_rows(told, _MOST_LINES)), "", *advice])


def _table(rows: Iterable[Row]) -> list[str]:
    lines = [f"{_ending(name, _NAME):{_NAME}}{a:>12}{b:>12}".rstrip() for name, a, b in rows]
    return ["", *lines] if lines else []


def _wrapped(lines: Iterable[str]) -> str:
    return "\n".join(textwrap.fill(line, _WIDTH, subsequent_indent="    ") for line in lines)


def heading(told: Figures) -> str:
    if not told.model:
        return f"A backend with {', '.join(told.sets) or 'no set'}."
    ranks = f"{told.ranks} rank{'s' * (told.ranks > 1)}" + f" ({told.mesh})" * bool(told.mesh)
    size = "" if told.budget_bytes is None else size_text(told.budget_bytes)
    budget = size if isinstance(told.budget, int) else told.budget + f", {size}" * bool(size)
    sets = ", ".join(told.sets) or "no set"
    return f"{told.model} on {ranks}, {told.device}, with {sets}. Memory budget: {budget}."


def memory_rows(told: Figures, most: int | None) -> Iterator[Row]:
    if told.planned is None or told.measured is None:
        return
    planned, measured = told.planned, told.measured
    yield "Memory of this rank", "planned", "measured"
    yield "peak", _bytes(planned.peak_bytes), _bytes(measured.peak_bytes)
    for kind in KINDS:
        yield f"  {kind}", _bytes(planned.by_kind[kind]), _bytes(measured.by_kind[kind])
    yield "by module, without the parameters", "", ""
    for module, _ in (Counter(planned.by_module) | Counter(measured.by_module)).most_common(most):
        both = (_bytes(each.by_module.get(module, 0)) for each in (planned, measured))
        yield f"  {module}", next(both), next(both)
    if told.allocator_peak_bytes is not None:
        yield "the process's peak, by PyTorch", "", _bytes(told.allocator_peak_bytes)


def time_rows(told: Figures) -> Iterator[Row]:
    if told.planned is None:
        return
    own = told.measured if told.timed is told.measured else None
    yield "Time of a step", "predicted", "measured"
    yield "from one to the next", "", seconds(told.step_seconds)
    for name in ("compute", "exposed"):
        both = (seconds(getattr(each, f"{name}_seconds", None)) for each in (told.planned, own))
        yield f"  {name}" + " communication" * (name == "exposed"), next(both), next(both)
    if own is not None:
        yield "  optimizer, data and Python", "", seconds(told.outside_seconds)


def sections(
    told: Figures, advice: Sequence[str], most: int | None
) -> Iterator[tuple[str, list[str]]]:
    """Each lists `most` items at the most, and says how many it leaves out."""

    def few(items: Sequence[str]) -> list[str]:
        left = len(items[most:]) if most else 0
        return [*items[:most], *[f"and {left} more"] * bool(left)]

    fates = [
        f"{len(names)} {fate}: {', '.join(few(_families(names)) if most else names)}"
        for fate, names in told.weights.items()
    ]
    fates += [f"{count} activations are {way}" for way, count in told.activations.items()]
    total = sum(each.seconds for each in told.compiles)
    found = {
        "Weights": fates,
        f"Compiles: {len(told.compiles)}, in {total:.1f} s": few([*map(str, told.compiles)]),
        "Not compiled": few(told.uncompiled),
        "What to try next": list(advice),
    }
    yield from ((title, items) for title, items in found.items() if items)


def _families(parameters: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(map(family, parameters)))


def _ending(name: str, width: int) -> str:
    return name if len(name) < width else f"{name[:12]}…{name[14 - width :]}"


def _bytes(count: int) -> str:
    return size_text(count) + "B" * (count < 1024)


def seconds(time: float | None) -> str:
    return "-" if time is None else f"{1e3 * time:,.1f} ms"
