"""`regraft verify`: gathers the evidence on each rule."""

import argparse
import functools
import logging
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence

import torch

from regraft._cli.run_graph import Setup, count_ranks
from regraft._compat.signatures import declare_by_name
from regraft._engine import find_declaration
from regraft._support.errors import Error
from regraft._support.files import check_output, read_input
from regraft._support.progress import progress
from regraft._verify.isolation import isolated
from regraft._verify.local import check_rule, is_local
from regraft._verify.outline import Rule
from regraft._verify.report import Report
from regraft._verify.samples import Files, Plans, sample_trials
from regraft._verify.subject import Finding, Subject
from regraft._verify.whole import Trial

Findings = dict[int, Finding]

# A rule that is right only for two ranks, or for an even split, is an easy slip.
_DEFAULT_RANKS = (2, 3)


def verify_command(arguments: argparse.Namespace) -> bool:
    torch.set_num_threads(1)  # a process that has started threads cannot fork safely
    warnings.simplefilter("ignore")
    logging.disable(
        logging.ERROR
    )  # PyTorch logs a traceback for each call that a meta function rejects
    files = [name for name in arguments.inputs if name == "-" or name.endswith(".graph")]
    sets = [name for name in arguments.inputs if name not in files] + arguments.rules
    if arguments.output:
        check_output(arguments.output, [*files, *sets])
    graphs = [read_input(name) for name in files]
    plans = _plans(sets, graphs, arguments)
    subject = plans[0][0]
    for warning in subject.engine.warnings():
        print(warning.text, file=sys.stderr)
    rules = _chosen(subject.rules, arguments.only)

    given = _run_graphs(plans, graphs, announce_idle=True)
    wrong = [rule for rule in subject.rules if given.get(rule.number, Finding()).worst.wrong]
    report = Report(wrong or rules)
    found = (
        (given[rule.number] for rule in wrong)
        if wrong
        else _examine(plans, rules, given, arguments.tries)
    )
    for rule, finding in zip(wrong or rules, found, strict=True):
        report.add(rule, finding)
    return report.finish(arguments.output)


def _plans(sets: Sequence[str], graphs: Files, arguments: argparse.Namespace) -> Plans:
    """The rules, and how to run a graph, for each number of ranks to try."""

    def declare(op: str) -> str:
        found = (find_declaration(name, text, op) for name, text in graphs)
        return next(filter(None, found), "") or declare_by_name(op)

    subject = Subject(sets, dict(arguments.define), declare)
    modules = [subject.engine.read(*graph) for graph in graphs]
    nodes = [node for module in modules for name in module.graphs() for node in module.nodes(name)]
    defined = (
        subject.engine.options()["world"] if subject.given.keys() & {"world", "mesh"} else None
    )
    if defined and arguments.ranks not in (None, defined):
        raise Error(f"--ranks is {arguments.ranks}, but the option world is {defined}")
    defaults = _DEFAULT_RANKS if any(rule.collective for rule in subject.rules) else (1,)
    worlds = {count_ranks(nodes, arguments.ranks or defined, world) for world in defaults}
    return [
        (subject.with_options({"world": world}), Setup(world, arguments.seed, dict(arguments.size)))
        for world in sorted(worlds)
    ]


def _chosen(rules: Sequence[Rule], names: Sequence[str]) -> Sequence[Rule]:
    if not rules:
        raise Error("there is no rule to verify: give a standard set's name or a rule file")
    if unknown := set(names) - {rule.name for rule in rules}:
        raise Error(f"no given set has a rule '{min(unknown)}'")
    return [rule for rule in rules if rule.name in names or not names]


def _run_graphs(plans: Plans, graphs: Files, announce_idle: bool = False) -> Findings:
    findings: Findings = {}
    for name, text in graphs:
        for subject, setup in plans:
            with progress(f"running {name}"):
                trial = Trial(subject, name, text, setup)
                found = trial.findings()
            fired = {firing.rule.number for firing in trial.firings}
            for number in fired:
                beside = Finding(note="it fired only beside a wrong rule")
                findings[number] = findings.get(number, Finding()) + found.get(number, beside)
            if announce_idle and not fired:
                print(f"{name}: note: no rule fires in this graph", file=sys.stderr)
            if not fired or any(finding.worst.wrong for finding in found.values()):
                break
    return findings


def _examine(
    plans: Plans, rules: Sequence[Rule], given: Mapping[int, Finding], tries: int
) -> Iterator[Finding]:
    """Each rule's finding in turn, from the given graphs, built ones and the samples."""
    subject, setup = plans[0]
    about_ranks = any(rule.collective for rule in subject.rules) or subject.engine.heeds_effort()

    @functools.cache
    def samples() -> Findings:
        findings: Findings = {}
        try:
            for trial in sample_trials(plans):
                findings = _run_graphs(*trial) | findings
                fired = findings.keys() | given.keys()
                if not about_ranks or all(r.number in fired for r in rules if r.edits):
                    break
        except Error:  # or else one rule's trouble, which that rule's own verdict tells
            if about_ranks:
                raise
        return findings

    local = [rule for rule in rules if rule.edits and is_local(rule)]
    results = isolated(
        [functools.partial(check_rule, subject, rule, tries, setup.seed) for rule in local]
    )
    for index, rule in enumerate(rules):
        finding = given.get(rule.number, Finding())
        if rule in local:
            with progress(f"rule {index + 1} of {len(rules)}: {rule.name}"):
                result = next(results)
            finding += Finding(note=result) if isinstance(result, str) else result
        if about_ranks or (rule.edits and not finding.graphs):
            finding += samples().get(rule.number, Finding())
        yield finding
