"""`regraft.draft`."""

import re
import warnings
from collections.abc import Callable, Iterator

import torch

from regraft._compat.signatures import declaration, operator_name
from regraft._config.rule_set import RuleSet, engine_of
from regraft._draft.examples import Function, candidates
from regraft._draft.probes import Prober
from regraft._draft.traces import Trace
from regraft._draft.tracing import Misfit
from regraft._draft.writer import RuleWriter
from regraft._support.errors import Error

_STAGES = ("forward", "step")


def draft(
    pattern: Callable[..., object],
    replacement: Callable[..., object],
    example_inputs: object = None,
    *,
    name: str | None = None,
    stage: str = "forward",
) -> str:
    """The text of a rule file that replaces what one function computes with what the other does.

    `example_inputs` holds the pattern's arguments, in order or by name. Those that are left out
    are guessed. The rule is named after the pattern, unless it has a `name`."""
    if stage not in _STAGES:
        raise Error(f"a rule is drafted for the stage {' or '.join(_STAGES)}, not {stage!r}")
    if name is not None and not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise Error(f"{name!r} cannot be a rule's name: use letters, digits and underscores")
    before, after = Function("pattern", pattern), Function("replacement", replacement)
    after.take_arguments_of(before)
    with warnings.catch_warnings(), torch.inference_mode(False), torch.enable_grad():
        warnings.simplefilter("ignore")  # the probes make calls that the user has not
        prober = _first_that_runs(before, after, example_inputs, stage)
        prober.probe()
    rule = RuleWriter(prober.trace, prober.generality).write(name or _name_of(pattern))
    settings = ", ".join(f"{each}={prober.trace.examples[each]!a}" for each in prober.fixed)
    parts = [
        "".join(_declarations(prober.trace)),
        f"stage {stage}\n",
        (f"# Drafted for {settings}.\n" if settings else "") + rule,
    ]
    text = "\n".join(filter(None, parts))
    RuleSet(["draft"], texts={"draft": text})  # raises what `regraft check` would say
    return text


def _first_that_runs(
    pattern: Function, replacement: Function, inputs: object, stage: str
) -> Prober:
    misfits: list[Misfit] = []
    for examples in candidates(pattern, inputs):
        try:
            return Prober(pattern, replacement, examples, stage)
        except Misfit as misfit:
            misfits.append(misfit)
    advice = "\n  hint: those were guessed, so give example inputs" if len(misfits) > 1 else ""
    raise Error(f"{misfits[0]}{advice}") from misfits[0].__cause__


def _name_of(pattern: Callable[..., object]) -> str:
    own = getattr(pattern, "__name__", "")
    return own if re.fullmatch(r"[A-Za-z]\w*", own, re.ASCII) else "drafted"


def _declarations(trace: Trace) -> Iterator[str]:
    """Of the user's own operators, which the command does not know."""
    standard = engine_of(RuleSet())
    for op in dict.fromkeys(call.op for call in trace.calls):
        if op is not None and not standard.is_standard(operator_name(op)):
            yield declaration(op) + "\n"
