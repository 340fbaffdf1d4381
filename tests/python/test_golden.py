"""Each tests/golden/**/NAME.graph names its arguments on its first line. NAME.expected holds the
rewritten graph, or the error. `./dev test --update` rewrites those."""

import json
import re
from pathlib import Path

import pytest

GOLDEN = Path(__file__).parents[1] / "golden"
CASES = sorted(GOLDEN.glob("*/*.graph"))


def rewrite(command, case, *more, text=None):
    arguments = case.read_text().partition("\n")[0].removeprefix("# rewrite:").split()
    source = case.name if text is None else "-"
    return command("rewrite", source, *arguments, *more, input=text, cwd=case.parent, status=None)


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.parent.name}/{case.stem}")
def test_golden_file(case, command, request):
    done = rewrite(command, case)
    actual = (
        done.stdout
        if done.returncode == 0
        else re.sub(r"^\S+ ", "", done.stderr.split("\n")[0]) + "\n"
    )
    expected = case.with_suffix(".expected")
    if request.config.getoption("--update"):
        expected.write_text(actual)
    assert actual == expected.read_text()

    if done.returncode == 0:  # the result stands alone, and the rules have nothing more to do
        command("check", "-", input=actual)
        assert rewrite(command, case, text=actual).stdout == actual


def test_every_standard_rule_fires_in_a_golden_case(command, root, tmp_path):
    fired = {"forbid_writes"}  # it ends in an error, which zero3/written.expected holds
    for case in CASES:
        if rewrite(command, case, "--stats", tmp_path / "stats").returncode == 0:
            fired |= set(json.loads((tmp_path / "stats").read_text())["fired"])
    texts = "".join(file.read_text() for file in (root / "rules").glob("*.rules"))
    assert set(re.findall(r"^rule (\w+)", texts, re.MULTILINE)) - fired == set()
