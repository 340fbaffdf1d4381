"""A report as a web page. It has no script, and all of the model's text in it is escaped."""

from collections.abc import Iterable, Sequence
from html import escape

from regraft._engine import size_text
from regraft._reporting import text
from regraft._reporting.course import Course
from regraft._reporting.figures import Figures

_WIDTH, _CURVE, _LANE = 1000, 140, 16
_LANES = {"compute": 0, "exposed": 0, "link": 1}
_STYLE = """
:root { color-scheme: light dark; }
body { max-width: 1040px; margin: auto; padding: 16px; font: 14px/1.5 system-ui, sans-serif; }
h1 { font-size: 18px; } h2 { margin: 24px 0 4px; font-size: 15px; }
h1, li, td { overflow-wrap: anywhere; }
figure { margin: 20px 0; } svg { display: block; width: 100%; }
.axis { display: flex; justify-content: space-between; opacity: 0.7; }
.tables { display: flex; flex-wrap: wrap; gap: 16px 48px; align-items: flex-start; }
th, td { padding: 0 0 0 16px; text-align: right; white-space: pre-wrap; }
tr :first-child { padding: 0; text-align: left; }
path, rect { fill: var(--colour); }
i { display: inline-block; padding: 5px; margin: 0 4px 0 12px; background: var(--colour); }
.memory { --colour: #7fb0ee; } .compute { --colour: #8a949e; }
.exposed { --colour: #e0492f; } .link { --colour: #2f9e6a; }
"""
_LEGEND = {"memory": "memory", "compute": "compute", "exposed": "exposed communication"}


def page(told: Figures, advice: Sequence[str]) -> str:
    tables = (text.memory_rows(told, None), text.time_rows(told))
    parts = [f"<h1>{escape(text.heading(told))}</h1>"]
    if told.planned is not None and told.measured is not None:
        highest = max(told.planned.peak_bytes, told.measured.peak_bytes, 1)
        by_host = ", by the host's clock" * (told.timed is not told.measured)
        parts.append(_figure("measured", f"Measured{by_host}", told.measured, highest))
        parts.append(_figure("planned", "Planned, with predicted times", told.planned, highest))
    parts.append(f'<div class="tables">{"".join(map(_table, tables))}</div>')
    sections = [*text.sections(told, advice, None)]
    sections.append(("Rules that fired", [f"{name}: {n}" for name, n in told.fired.items() if n]))
    for title, items in sections:
        listed = "".join(f"<li>{escape(item)}</li>" for item in items)
        parts.append(f"<h2>{escape(title)}</h2><ul>{listed}</ul>")
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width">\n<link rel="icon" href="data:,">\n'
        f"<title>regraft: {escape(told.model)}</title>\n<style>{_STYLE}</style>\n"
    ) + "\n".join([*parts, "</html>\n"])


def _table(rows: Iterable[text.Row]) -> str:
    lines = (
        "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
        for index, row in enumerate(rows)
        for tag in ["td" if index else "th"]
    )
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def _figure(name: str, title: str, course: Course, highest: int) -> str:
    end = max((span.start + span.seconds for span in course.spans), default=0) or 1
    levels = "".join(
        f"H{_WIDTH * time / end:.2f}V{_CURVE * (1 - live / highest):.1f}"
        for time, live in course.memory
    )
    shapes = [f'<path class="memory" d="M0,{_CURVE}{levels}H{_WIDTH}V{_CURVE}z"/>']
    busy = _bar("compute", 0, _WIDTH, "")  # behind the calls that are too short to draw
    for span in course.spans:
        left, width = _WIDTH * span.start / end, _WIDTH * span.seconds / end
        if width >= (0.5 if span.track == "compute" else 0.01):
            shapes.append(
                _bar(span.track, left, width, f"{span.label}: {text.seconds(span.seconds)}")
            )
    legend = _LEGEND | ({"link": "link"} if any(s.track == "link" for s in course.spans) else {})
    keys = "".join(f'<i class="{key}"></i>{label}' for key, label in legend.items())
    return (
        f'<figure id="{name}"><figcaption><b>{title}</b>: a peak of {size_text(course.peak_bytes)}'
        f'{keys}</figcaption><svg role="img" aria-label="{title}: memory and timeline" '
        f'viewBox="0 0 {_WIDTH} {_CURVE + 2 * (_LANE + 4)}">{busy}{"".join(shapes)}</svg>'
        f'<div class="axis"><span>0</span><span>{text.seconds(end)}</span></div></figure>'
    )


def _bar(track: str, left: float, width: float, tip: str) -> str:
    top = _CURVE + 4 + _LANES[track] * (_LANE + 4)
    return (
        f'<rect class="{track}" x="{left:.2f}" y="{top}" width="{width:.2f}" height="{_LANE}">'
        f"<title>{escape(tip)}</title></rect>"
    )
