"""Prints each rule's verdict as it comes, and the counterexamples at the end."""

from collections import Counter
from collections.abc import Sequence

from regraft._support.files import write_output
from regraft._verify.outline import Rule
from regraft._verify.subject import Finding

_MOST_LINES_SHOWN = 60
_ROUNDING = 0.1  # an error below this may be no slip


class Report:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._width = max(len(rule.name) for rule in rules)
        self._verdicts: Counter[str] = Counter()
        self._wrong: list[tuple[Rule, Finding]] = []

    def add(self, rule: Rule, finding: Finding) -> None:
        verdict, detail = _verdict(rule, finding)
        self._verdicts[verdict] += 1
        print(f"{verdict:<9}  {rule.name:<{self._width}}  {detail}", flush=True)
        if finding.worst.wrong:
            self._wrong.append((rule, finding))

    def finish(self, output: str | None) -> bool:
        """Whether all rules passed."""
        for rule, finding in self._wrong:
            print(f"\n{rule.place}: error: rule '{rule.name}' is wrong{finding.note}:")
            print(f"  {finding.worst.detail}")
            if finding.worst.error < _ROUNDING:
                word = "approximate" if rule.tolerance is None else "approximate TOLERANCE"
                print(f"  hint: if that is only rounding, say so with '{word}'")
            lines = finding.counterexample.count("\n")
            long = f"  The counterexample has {lines} lines; -o saves it.\n"
            print(finding.counterexample if lines <= _MOST_LINES_SHOWN else long, end="")
        counts = (f"{count} {verdict.lower()}" for verdict, count in self._verdicts.items())
        print("\n" + ", ".join(counts), flush=True)
        if output and self._wrong:
            write_output(output, self._wrong[0][1].counterexample)
        return set(self._verdicts) == {"ok"}


def _verdict(rule: Rule, finding: Finding) -> tuple[str, str]:
    if finding.worst.wrong:
        return "WRONG", "see below"
    if finding.graphs:
        graphs = f"{finding.graphs} graph{'s' * (finding.graphs > 1)}"
        error = (
            f"{finding.worst.error:.2g} in {finding.worst.dtype}" if finding.worst.error else "0"
        )
        approximate = ", approximate" * (rule.tolerance is not None)
        return "ok", f"{graphs}, largest error {error}{approximate}"
    if not rule.edits:
        return "ok", "it only sets tags or raises errors"
    return "UNCHECKED", finding.note or "it did not fire; give a graph in which it does"
