"""`regraft verify`: gathers the evidence on each rule, and reports it."""

import argparse
import dataclasses
import functools
import sys
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from regraft._engine import find_declaration
from regraft._errors import Error
from regraft._files import read_input, write_output
from regraft._outline import Rule
from regraft._progress import progress
from regraft._rules import STANDARD_FOLDER
from regraft._run_graph import Setup, count_ranks
from regraft._signatures import declare_by_name
from regraft._verify.isolation import isolated
from regraft._verify.local import check_rule, is_local
from regraft._verify.subject import Finding, Subject
from regraft._verify.whole import Trial

type Findings = dict[int, Finding]
type Files = Sequence[tuple[str, bytes]]

_DEFAULT_RANKS = 2


def verify_command(arguments: argparse.Namespace) -> bool:
    torch.set_num_threads(1)  # a process that has started threads cannot fork safely
    is_graph = {name: name == "-" or name.endswith(".graph") for name in arguments.inputs}
    graphs = [read_input(name) for name in is_graph if is_graph[name]]
    sets = [*(name for name in is_graph if not is_graph[name]), *arguments.rules]
    warnings.simplefilter("ignore")
    subject, setup = _load(sets, graphs, arguments)
    if subject.engine.warnings():
        print(subject.engine.warnings(), file=sys.stderr)

    findings: Findings = {}
    for name, text in graphs:
        with progress(f"running {name}"):
            trial = Trial(subject, name, text, setup)
            _merge(findings, trial.findings())
        if not trial.firings:
            print(f"{name}: note: no rule fires in this graph", file=sys.stderr)
    if wrong := [
        rule for rule in subject.rules if findings.get(rule.number, Finding()).worst.wrong
    ]:
        return _report(wrong, findings, arguments.output)

    local = [rule for rule in subject.rules if rule.edits and is_local(rule)]
    results = isolated(
        [
            functools.partial(check_rule, subject, rule, arguments.graphs, setup.seed)
            for rule in local
        ]
    )
    for done, rule in enumerate(local):
        with progress(f"rule {done + 1} of {len(local)}: {rule.name}"):
            result = next(results)
        _merge(findings, {rule.number: Finding(note=result) if isinstance(result, str) else result})
    if subject.engine.rules_at("layout") or any(
        _is_unchecked(rule, findings) for rule in subject.rules
    ):
        _run_samples(subject, setup, findings)
    return _report(subject.rules, findings, arguments.output)


def _load(
    sets: Sequence[str], graphs: Files, arguments: argparse.Namespace
) -> tuple[Subject, Setup]:
    def declare(op: str) -> str:
        found = (find_declaration(name, text, op) for name, text in graphs)
        return next(filter(None, found), "") or declare_by_name(op)

    subject = Subject(sets, dict(arguments.define), declare)
    if not subject.rules:
        raise Error("there is no rule to verify: give a standard set's name or a rule file")
    modules = [subject.engine.read(*graph) for graph in graphs]
    nodes = [node for module in modules for name in module.graphs() for node in module.nodes(name)]
    defined = subject.engine.options()["world"] if "world" in subject.given else None
    if defined and arguments.ranks not in (None, defined):
        raise Error(f"--ranks is {arguments.ranks}, but the option world is {defined}")
    distributed = any(rule.collective for rule in subject.rules)
    world = count_ranks(nodes, arguments.ranks or defined, _DEFAULT_RANKS if distributed else 1)
    if world > 1:
        subject = subject.with_options({"world": world})
    return subject, Setup(world, arguments.seed, dict(arguments.size))


def _run_samples(subject: Subject, setup: Setup, findings: Findings) -> None:
    for path in sorted((STANDARD_FOLDER / "samples").glob("*.graph")):
        with progress(f"running {path.name}"):
            try:
                trial = Trial(subject, str(path), path.read_bytes(), setup)
                found = trial.findings()
                excuse = "it fired only beside a wrong rule"
                fired = {firing.rule.number for firing in trial.firings}
            except Error as error:
                found, excuse = {}, f"in {path}: {error}"
                fired = {rule.number for rule in subject.rules if not is_local(rule)}
        _merge(findings, {number: Finding(note=excuse) for number in fired} | found)


def _merge(findings: Findings, more: Mapping[int, Finding]) -> None:
    """The first proof that a rule is wrong stands."""
    for number, new in more.items():
        old = findings.get(number, Finding())
        kept = (
            old
            if old.worst.wrong or (old.worst >= new.worst and old.note) or old.worst > new.worst
            else new
        )
        findings[number] = dataclasses.replace(kept, graphs=old.graphs + new.graphs)


def _is_unchecked(rule: Rule, findings: Findings) -> bool:
    return rule.edits and not findings.get(rule.number, Finding()).graphs


def _report(rules: Sequence[Rule], findings: Findings, output: str | None) -> bool:
    width = max(len(rule.name) for rule in rules)
    verdicts: Counter[str] = Counter()
    wrong = []
    for rule in rules:
        finding = findings.get(rule.number, Finding())
        verdict, detail = _verdict(rule, finding)
        verdicts[verdict] += 1
        print(f"{verdict:<9}  {rule.name:<{width}}  {detail}")
        if finding.worst.wrong:
            wrong.append((rule, finding))
    for rule, finding in wrong:
        print(f"\n{rule.place}: error: rule '{rule.name}' is wrong{finding.note}:")
        print(f"  {finding.worst.detail}\n{finding.counterexample}", end="")
    print(
        "\n" + ", ".join(f"{count} {verdict.lower()}" for verdict, count in verdicts.items()),
        flush=True,
    )
    examples = [finding.counterexample for _, finding in wrong if finding.counterexample]
    if output and examples:
        write_output(output, examples[0])
    return set(verdicts) == {"ok"}


def _verdict(rule: Rule, finding: Finding) -> tuple[str, str]:
    if finding.worst.wrong:
        return "WRONG", "see below"
    if finding.graphs:
        error = (
            f"{finding.worst.error:.2g} in {finding.worst.dtype}" if finding.worst.error else "0"
        )
        approximate = ", approximate" * (rule.tolerance is not None)
        graphs = f"{finding.graphs} graph{'s' * (finding.graphs > 1)}"
        return "ok", f"{graphs}, largest error {error}{approximate}"
    if not rule.edits:
        return "ok", "it only sets tags or raises errors"
    return "UNCHECKED", finding.note or "it did not fire; give a graph in which it does"
