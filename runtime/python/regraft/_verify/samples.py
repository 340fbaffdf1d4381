"""The graphs on which rules about a whole training step are tried."""

import dataclasses
import tomllib
from collections.abc import Iterator, Sequence
from typing import Any

from regraft._cli.run_graph import Setup
from regraft._config.rule_set import STANDARD_FOLDER
from regraft._config.rules import load_rules
from regraft._support.files import read_input
from regraft._verify.subject import Subject

Files = Sequence[tuple[str, bytes]]
Plans = Sequence[tuple[Subject, Setup]]

_FOLDER = STANDARD_FOLDER / "samples"


def sample_trials(plans: Plans) -> Iterator[tuple[Plans, Files]]:
    """The samples as they are, and then under each of their settings that suits the rules."""
    files = [read_input(str(path)) for path in sorted(_FOLDER.glob("*.graph"))]
    settings = tomllib.loads((_FOLDER / "settings.toml").read_text())["setting"]
    names = {rule.name for rule in plans[0][0].rules}
    telling = next((setting["rule"] for setting in settings if setting.get("rule") in names), "")
    special = [setting for setting in settings if setting.get("rule") == telling]
    if not special:
        yield plans, files
    for setting in special or [setting for setting in settings if "rule" not in setting]:
        for subject, setup in plans[:1] if "ranks" in setting else plans:
            if special or _suits(setting, subject):
                setup = dataclasses.replace(setup, world=setting.get("ranks", setup.world))
                own = [read_input(str(_FOLDER / name)) for name in setting.get("graphs", ())]
                yield _trial(setting, subject, setup, own or files)


def _suits(setting: dict[str, Any], subject: Subject) -> bool:
    free = subject.engine.options().keys() - subject.given.keys()
    places = bool(subject.engine.rules_at("layout"))
    return setting.get("options", {}).keys() <= free and places != (
        "placed_by" in setting or "beside" in setting
    )


def _trial(
    setting: dict[str, Any], subject: Subject, setup: Setup, files: Files
) -> tuple[Plans, Files]:
    ranks = {"world": setup.world}
    subject = subject.beside(setting["beside"]) if "beside" in setting else subject
    plans = [(subject.with_options(ranks | setting.get("options", {})), setup)]
    if "placed_by" not in setting:
        return plans, files
    mesh = {name: given for name, given in setting.get("options", {}).items() if name == "mesh"}
    rules = load_rules([setting["placed_by"]], ranks | mesh)
    placed = []
    for name, text in files:
        rules.rewrite(module := rules.read(name, text), None, None)
        placed.append((f"{name} after {setting['placed_by']}", module.text().encode()))
    return plans, placed
