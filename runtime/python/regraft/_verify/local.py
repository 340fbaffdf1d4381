"""Checks one rule on graphs that are built from its pattern."""

import contextlib
import itertools
import random
from collections import Counter
from collections.abc import Sequence

import torch

from regraft._errors import Error, first_line
from regraft._outline import ROOT, Call, Rule
from regraft._run_graph import Setup, run_graph
from regraft._verify.compare import Difference, compare, magnitude
from regraft._verify.dice import Dice, Recipe
from regraft._verify.example import Example, NoKernel
from regraft._verify.operands import STYLE, Undrawable
from regraft._verify.subject import Finding, Subject

_DRAWS_PER_GRAPH = 25
_FEWEST_DRAWS = 5000
_BLIND_SHARE = 0.35
_MOST_SWITCHES = 4


def is_local(rule: Rule) -> bool:
    """The others are about ranks or a whole training step."""
    on_parameters = any(
        isinstance(c, Call) and c.slot == ROOT and c.op.name == "param" for c in rule.constraints
    )
    return not rule.collective and not on_parameters


def check_rule(subject: Subject, rule: Rule, wanted: int, seed: int) -> Finding:
    """Goes on until the rule has fired in `wanted` graphs, and keeps the smallest that is wrong."""
    source = random.Random(f"{seed} {rule.name}")
    variants = _variants(subject, rule)
    finding, setup = Finding(), Setup(seed=seed)
    recipes: list[Recipe] = []
    obstacles: Counter[tuple[int, str]] = Counter()
    for _ in range(max(_FEWEST_DRAWS, _DRAWS_PER_GRAPH * wanted)):
        dice = Dice(
            source, source.choice(recipes) if recipes and source.random() > _BLIND_SHARE else {}
        )
        variant = dice.pick(STYLE, "options", variants)
        try:
            example = Example(variant.engine, rule, dice)
            difference, shown = _try(variant, rule, example, setup)
        except NoKernel as reason:
            return Finding(note=str(reason))
        except Undrawable as reason:
            obstacles[getattr(reason, "progress", 0), str(reason)] += 1
            continue
        recipes.append(dice.recipe)
        finding.graphs += 1
        if not difference.wrong:
            finding.worst = max(finding.worst, difference)
        elif not finding.worst.wrong or _plainness(difference, shown) < _plainness(
            finding.worst, finding.counterexample
        ):
            switches = [
                f"{name}={str(on).lower()}"
                for name, on in variant.given.items()
                if name not in subject.given
            ]
            finding.worst, finding.counterexample = difference, shown
            finding.note = "".join(f" with -D {switch}" for switch in switches)
        if finding.graphs == wanted:
            break
    if not finding.graphs:
        finding.note = max(obstacles, key=lambda key: (key[0], obstacles[key]))[1]
    return finding


class _Unfired(Undrawable):
    """The graph was built. `progress` ranks how near it came to a comparison."""

    def __init__(self, progress: int, reason: str) -> None:
        super().__init__(reason)
        self.progress = progress


def _plainness(difference: Difference, text: str) -> tuple[bool, int]:
    """A fault that shows in float32 is not taken for a quirk of some rare type."""
    return difference.dtype != "f32", len(text)


def _variants(subject: Subject, rule: Rule) -> Sequence[Subject]:
    """The rules under each setting of the switches that this one reads and the user left alone."""
    options = subject.engine.options()
    switches = [
        name
        for name in sorted(rule.options - subject.given.keys())
        if isinstance(options[name], bool)
    ][:_MOST_SWITCHES]
    variants = []
    for count in range(len(switches) + 1):
        for flipped in itertools.combinations(switches, count):
            with contextlib.suppress(Error):  # an option's own condition may forbid this
                variants.append(subject.with_options({name: not options[name] for name in flipped}))
    return variants


def _try(subject: Subject, rule: Rule, example: Example, setup: Setup) -> tuple[Difference, str]:
    """The outcome, and the graph's text if it is wrong."""
    try:
        original = subject.engine.read("<example>", example.text)
    except Error as error:
        raise Undrawable(first_line(error)) from None
    try:
        rewritten = subject.rewrite("<example>", example.text, limit=1, only=rule)
    except Error as error:
        if rule.raises:
            raise _Unfired(2, first_line(error)) from None
        return Difference.failure(f"rewriting fails: {error}"), original.text()
    if rewritten.refusal:
        raise _Unfired(2, rewritten.refusal.removeprefix(f"rule '{rule.name}' "))
    if not rewritten.firings:
        raise _Unfired(1, "no graph that was built met its conditions; give one that does")
    try:
        (expected,) = run_graph(original, "example", setup)
    except Error as error:
        raise _Unfired(3, first_line(error)) from None
    try:
        (actual,) = run_graph(rewritten.module, "example", setup)
    except Error as error:
        return Difference.failure(
            f"the rewritten graph fails: {first_line(error)}"
        ), original.text()
    if not any(tensor.numel() for tensor in expected.values()):
        raise _Unfired(3, "it fired only where there was nothing to compare")
    if all(
        torch.equal(expected[key], actual[key]) and expected[key].dtype == actual[key].dtype
        for key in expected
    ):
        return Difference(), ""
    # Where large numbers cancel, rounding leaves an error of their size.
    scale = max(magnitude(example.tensors), 1)
    worst = max(compare(key, expected[key], actual[key], scale, rule.tolerance) for key in expected)
    return worst, original.text() if worst.wrong else ""
