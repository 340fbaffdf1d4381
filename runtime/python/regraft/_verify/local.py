"""Checks one rule on graphs that are built from its pattern."""

import contextlib
import itertools
import random
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from regraft._cli.run_graph import Setup, run_graph
from regraft._distributed.local_ranks import Results
from regraft._support.errors import Error, NoKernel, first_line
from regraft._verify.compare import Difference, compare, tolerance_of
from regraft._verify.dice import Dice, Recipe
from regraft._verify.example import build_example
from regraft._verify.gradients import compare_gradients
from regraft._verify.operands import STYLE, Undrawable
from regraft._verify.outline import ROOT, Call, Choice, Constraint, Rule
from regraft._verify.sketch import GRAPH, Leaves, Sketch
from regraft._verify.subject import Finding, Subject

_DRAWS_PER_GRAPH = 25
_FEWEST_DRAWS = 5000
_WORK_PER_DRAW = 1000  # a count and not a time, so that a seed always gives the same verdict
_BLIND_SHARE = 0.35
_MOST_SWITCHES = 4
_GRAPHS_REWRITTEN_TO_THE_END = 10
_ENDLESS = 100  # firings, in a graph of a few nodes

# How far a draw got: which of these steps it ended in, and how far into that.
Reach = tuple[int, int]
_BUILDING, _MATCHING, _FIRING, _RUNNING, _COMPARED = range(5)


class _Stopped(Exception):
    def __init__(self, step: int, reason: str, progress: int = 0) -> None:
        super().__init__(reason)
        self.reach = (step, progress)


def is_local(rule: Rule) -> bool:
    """The others are about ranks or a whole training step."""
    roots = (c.op.name for c in rule.constraints if isinstance(c, Call) and c.slot == ROOT)
    return not rule.collective and not {"param", "return", "backward", "grad"}.intersection(roots)


def check_rule(subject: Subject, rule: Rule, wanted: int, seed: int) -> Finding:
    """Goes on until the rule has fired in `wanted` graphs, and keeps the plainest that is wrong."""
    source = random.Random(f"{seed} {rule.name}")
    variants = _variants(subject, rule)
    recipes: defaultdict[Reach, list[Recipe]] = defaultdict(list)
    obstacles: defaultdict[Reach, list[str]] = defaultdict(list)
    outcomes: list[Finding] = []
    draws, work = max(_FEWEST_DRAWS, _DRAWS_PER_GRAPH * wanted), 0
    for _ in range(draws):
        guided = recipes and source.random() > _BLIND_SHARE
        dice = Dice(source, source.choice(recipes[max(recipes)]) if guided else {})
        variant = dice.pick(STYLE, "options", variants)
        to_the_end = len(outcomes) < _GRAPHS_REWRITTEN_TO_THE_END
        sketch = Sketch(variant.engine, _leaves(rule, dice))
        try:
            outcomes.append(_try(variant, rule, sketch, dice, Setup(seed=seed), to_the_end))
            recipes[_COMPARED, 0].append(dice.recipe)
        except NoKernel as reason:
            return Finding(note=" ".join(str(reason).split()))
        except _Stopped as stop:
            recipes[stop.reach].append(dice.recipe)
            obstacles[stop.reach].append(str(stop))
        work += sketch.work
        if len(outcomes) == wanted or work > _WORK_PER_DRAW * draws:
            break
    if not outcomes:
        return Finding(note=_commonest(obstacles[max(obstacles)]))
    wrong = [outcome for outcome in outcomes if outcome.worst.wrong]
    finding = min(wrong, key=_intricacy) if wrong else max(outcomes, key=lambda f: f.worst)
    finding.graphs = len(outcomes)
    return finding


def _leaves(rule: Rule, dice: Dice) -> Leaves:
    """Constants make the plainer counterexample, but a rule may know that they have no gradient."""
    if not rule.keeps_gradients:
        return "constants"
    if not _matches_constants(rule.constraints):
        return "learned constants"
    return "inputs" if dice.chance(STYLE, "inputs", 0.5) else "constants"


def _matches_constants(constraints: Sequence[Constraint]) -> bool:
    return any(
        any(map(_matches_constants, each.branches))
        if isinstance(each, Choice)
        else isinstance(each, Call) and each.op.name == "constant"
        for each in constraints
    )


def _intricacy(wrong: Finding) -> tuple[bool, int, int]:
    """A wrong number in float32 is the plainest proof, and is not taken for a rare type's quirk."""
    rare = set(re.findall(r": (\w+)\[", wrong.counterexample)) - {"f32"}
    return not wrong.worst.dtype, len(rare), len(wrong.counterexample)


def _commonest(reasons: Sequence[str]) -> str:
    shapes = [re.sub(r"%\w+|\w*\[.*?\]|[-\d.]+", "", reason) for reason in reasons]
    return reasons[shapes.index(Counter(shapes).most_common(1)[0][0])]


def _variants(subject: Subject, rule: Rule) -> Sequence[Subject]:
    """The rules under each setting of the switches that this one reads and the user left alone."""
    options = subject.engine.options()
    free = sorted(rule.options - subject.given.keys())
    switches = [name for name in free if isinstance(options[name], bool)][:_MOST_SWITCHES]
    variants = []
    for count in range(len(switches) + 1):
        for flipped in itertools.combinations(switches, count):
            with contextlib.suppress(Error):  # an option's own condition may forbid this
                variants.append(subject.with_options({name: not options[name] for name in flipped}))
    return variants


def _try(
    subject: Subject, rule: Rule, sketch: Sketch, dice: Dice, setup: Setup, to_the_end: bool
) -> Finding:
    try:
        build_example(sketch, rule, dice)
        original = sketch.finish()
        text = original.text()
    except NoKernel:
        raise
    except (Undrawable, Error) as reason:
        raise _Stopped(_BUILDING, first_line(reason), min(len(sketch.calls), 1)) from None

    def outcome(difference: Difference) -> Finding:
        if not difference.wrong:
            return Finding(1, difference)
        if op := sketch.stray_reader():
            raise _Stopped(_RUNNING, f"{op} reads beyond the operands that were made up for it")
        return Finding(1, difference, counterexample=subject.counterexample(original, setup))

    try:
        rewritten = subject.rewrite(GRAPH, text, limit=1, only=rule)
    except Error as error:
        if rule.raises:
            raise _Stopped(_FIRING, first_line(error)) from None
        return outcome(Difference.failure(f"rewriting fails: {error}"))
    if rewritten.refusal:
        raise _Stopped(_FIRING, rewritten.refusal.removeprefix(f"rule '{rule.name}' "))
    if not rewritten.firings:
        progress, part = subject.engine.nearest_miss(rewritten.module, rule.number)
        raise _Stopped(
            _MATCHING,
            f"no graph that was built got past `{' '.join(part.split())}`; give one that does",
            progress,
        )
    try:
        (expected,) = run_graph(original, GRAPH, setup)
    except Error as error:
        raise _Stopped(_RUNNING, first_line(error)) from None
    if not any(tensor.numel() for tensor in expected.values()):
        raise _Stopped(_RUNNING, "it fired only where there was nothing to compare")
    try:
        (actual,) = run_graph(rewritten.module, GRAPH, setup)
    except NoKernel:
        raise
    except Error as error:
        return outcome(Difference.failure(f"the rewritten graph fails: {first_line(error)}"))
    difference = _compare(rule, sketch, expected, actual)
    if rule.keeps_gradients and not difference.wrong:
        graphs = original.nodes(GRAPH), rewritten.module.nodes(GRAPH)
        difference = max(difference, compare_gradients(*graphs, setup, rule.tolerance))
    if to_the_end and not difference.wrong:
        with contextlib.suppress(Error):
            if len(subject.rewrite(GRAPH, text, _ENDLESS, only=rule).firings) == _ENDLESS:
                difference = Difference.failure("its result matches again, without end")
    return outcome(difference)


def _compare(rule: Rule, sketch: Sketch, expected: Results, actual: Results) -> Difference:
    approximate = rule.tolerance is not None
    floor = max(map(tolerance_of, sketch.dtypes()), default=0) if approximate else 0

    def at(index: int, key: str) -> Difference:
        rounding = max(tolerance_of(expected[key].dtype), floor)
        tolerance = max(rounding, rule.tolerance or 0)

        def least_scale() -> float:
            return max(sketch.sensitivity(index, rounding) / tolerance, 1 if rule.tolerance else 0)

        return compare(key, expected[key], actual[key], tolerance, least_scale, approximate)

    return max(itertools.starmap(at, enumerate(expected)))
