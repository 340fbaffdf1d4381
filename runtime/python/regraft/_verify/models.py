"""`regraft verify` for rules about ONNX: runs models in onnxruntime, before and after rewriting."""

import argparse
import bisect
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import onnx
import onnxruntime

from regraft._config.rule_set import STANDARD_FOLDER, RuleSet, engine_of, standard_dialects
from regraft._engine import Module, Rules
from regraft._onnx import calls
from regraft._onnx.exporter import export_model
from regraft._onnx.files import ModelFile
from regraft._onnx.importer import import_model
from regraft._onnx.inputs import draw_inputs
from regraft._support.errors import Error, first_line
from regraft._verify.outline import Rule

# As for graphs. A whole model carries the rounding of an approximate rule through all its layers.
_TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 4e-3}
_OF_APPROXIMATE_RULES = 10


@dataclass(frozen=True)
class _Outcome:
    firings: list[tuple[Rule, str]]
    error: float = 0.0
    fault: str = ""


class _Trial:
    def __init__(
        self, rules: RuleSet, path: str, arguments: argparse.Namespace, folder: str
    ) -> None:
        self._engine, self._path, self._seed = engine_of(rules), path, arguments.seed
        self._rules, self._scratch = self._engine.outlines(), f"{folder}/rewritten.onnx"
        graph = ModelFile(path).proto.graph
        self._names = [output.name for output in graph.output]
        self._inputs = draw_inputs(graph, dict(arguments.size), arguments.seed, arguments.given)
        self._expected = self._run(path)
        if isinstance(self._expected, str):
            raise Error(
                f"the model does not run as it is: {self._expected}; try --inputs or --size"
            )

    def outcome(self, limit: int | None = None) -> _Outcome:
        """After so many firings."""
        source = import_model(ModelFile(self._path))
        text, found = rewrite_text(self._engine, self._path, source.text, limit)
        firings = [(self._rules[number], root) for number, _, root in found]
        try:
            export_model(source, standard_dialects().parse(text), self._scratch)
        except Error as error:
            return _Outcome(firings, fault=str(error))
        actual = self._run(self._scratch)
        if isinstance(actual, str):
            return _Outcome(firings, fault=f"the model no longer runs: {actual}")
        own = [rule.tolerance for rule, _ in firings if rule.tolerance is not None]
        each = [
            _compare(*row, own) for row in zip(self._names, self._expected, actual, strict=True)
        ]
        faults = [fault for _, fault in each if fault]
        return _Outcome(firings, max((error for error, _ in each), default=0), "".join(faults[:1]))

    def first_fault(self, last: _Outcome) -> _Outcome:
        counts = range(len(last.firings) + 1)
        return self.outcome(
            bisect.bisect_left(counts, True, key=lambda n: bool(self.outcome(n).fault))
        )

    def _run(self, path: str) -> Any:
        """The outputs, or why there are none."""
        onnxruntime.set_seed(self._seed)
        try:
            return calls.start_session(path).run(None, self._inputs)
        except Exception as error:  # its errors have no other base
            return first_line(error)


def verify_models(arguments: argparse.Namespace) -> bool:
    models = [name for name in arguments.inputs if name.lower().endswith(".onnx")]
    sets = [name for name in arguments.inputs if name not in models] + arguments.rules
    if not sets:
        raise Error("give a rule set to verify")
    rule_set = RuleSet(sets, dict(arguments.define))
    rules = engine_of(rule_set).outlines()
    if unknown := set(arguments.only) - {rule.name for rule in rules}:
        raise Error(f"no given set has a rule '{min(unknown)}'")
    errors: dict[int, list[float]] = {rule.number: [] for rule in rules}
    with tempfile.TemporaryDirectory() as folder:
        for name, path in [*((name, name) for name in models), *_samples(folder)]:
            try:
                own = arguments if name in models else _for_samples(arguments)
                trial = _Trial(rule_set, path, own, folder)
                outcome = trial.outcome()
                if outcome.fault:
                    return _report_fault(name, trial.first_fault(outcome))
            except Error as error:
                raise Error(
                    error if ": error: " in str(error) else f"{name}: error: {error}"
                ) from None
            for number in {rule.number for rule, _ in outcome.firings}:
                errors[number].append(outcome.error)
    return _report([r for r in rules if not arguments.only or r.name in arguments.only], errors)


def _samples(folder: str) -> Iterable[tuple[str, str]]:
    for sample in sorted((STANDARD_FOLDER / "samples/onnx").glob("*.onnxtxt")):
        path = Path(folder, sample.stem).with_suffix(".onnx")
        onnx.save(onnx.parser.parse_model(sample.read_text()), path)
        yield str(sample), str(path)


def _for_samples(arguments: argparse.Namespace) -> argparse.Namespace:
    return argparse.Namespace(seed=arguments.seed, size=[], given=None)


def rewrite_text(
    rules: Rules, name: str, text: str, limit: int | None = None
) -> tuple[str, list[tuple[int, str, str]]]:
    """As the command rewrites a model's graph. Gives the firings too."""
    module = rules.read(name, text)
    firings, _ = rules.trace(module, None, limit, None, _evaluate, _infer_types)
    return module.text(), firings


def _evaluate(call: Module) -> list[list[Any]] | None:
    return calls.evaluate(call.nodes(call.graphs()[0]))


def _infer_types(call: Module) -> list[str] | str | None:
    return calls.infer_types(call.nodes(call.graphs()[0]))


def _compare(name: str, expected: Any, actual: Any, own: Sequence[float]) -> tuple[float, str]:
    """The error, and what is wrong if that is too large. `own` are the rules' tolerances."""
    if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        pairs = zip(expected, actual, strict=True)
        return max((_compare(name, *pair, own) for pair in pairs), default=(0, ""))
    before, after = numpy.asarray(expected), numpy.asarray(actual)
    if (before.dtype, before.shape) != (after.dtype, after.shape):
        old, new = (f"{array.dtype}{list(array.shape)}" for array in (before, after))
        return 0, f"{name} has become {new}, and was {old}"
    if before.dtype.name not in _TOLERANCES:
        changed = numpy.flatnonzero(before != after)[:1]
        return 0, "".join(
            f"{name} has become {after.flat[i]}, and was {before.flat[i]}" for i in changed
        )
    finite = numpy.isfinite(before)
    if not numpy.array_equal(before[~finite], after[~finite], equal_nan=True):
        return 0, f"{name} has lost a NaN or an infinity"
    before, after = before[finite].astype(float), after[finite].astype(float)
    differences = numpy.nan_to_num(abs(before - after), nan=numpy.inf)
    if not differences.any():
        return 0, ""
    allowed = _TOLERANCES[numpy.asarray(expected).dtype.name]
    allowed = max([allowed * (_OF_APPROXIMATE_RULES if own else 1), *own])
    scale, worst = abs(before).max() or 1, differences.argmax()
    error = differences[worst] / scale
    return error, "" if error <= allowed else (
        f"{name} has become {after[worst]:.6g}, and was {before[worst]:.6g}: "
        f"an error of {error:.2g} on a scale of {scale:.3g}, where {allowed:g} is allowed"
    )


def _report_fault(model: str, outcome: _Outcome) -> bool:
    if not outcome.firings:
        raise Error(f"with no rule at all, {outcome.fault}")
    rule, root = outcome.firings[-1]
    print(f"WRONG      {rule.name}  see below\n")
    print(f"{rule.place}: error: rule '{rule.name}' is wrong, at {root} in {model}:")
    print(f"  {outcome.fault}")
    print(f"  hint: 'regraft rewrite --max-firings {len(outcome.firings)} --steps' ends with it")
    print("\n1 wrong")
    return False


def _report(rules: Sequence[Rule], errors: dict[int, list[float]]) -> bool:
    width = max((len(rule.name) for rule in rules), default=0)
    verdicts: Counter[str] = Counter()
    for rule in rules:
        found = errors[rule.number]
        verdict = "ok" if found or not rule.edits else "UNCHECKED"
        if found:
            detail = f"{len(found)} model{'s' * (len(found) > 1)}, largest error {max(found):.2g}"
        elif rule.edits:
            detail = "it did not fire; give a model in which it does"
        else:
            detail = "it only sets tags or raises errors"
        verdicts[verdict] += 1
        print(f"{verdict:<9}  {rule.name:<{width}}  {detail}")
    print("\n" + ", ".join(f"{count} {verdict.lower()}" for verdict, count in verdicts.items()))
    return "UNCHECKED" not in verdicts
