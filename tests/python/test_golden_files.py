"""`regraft test`. The project's own cases, under tests/golden, are run by `./dev test`."""

import os
import resource
from xml.etree import ElementTree

import pytest

INPUT = """graph g {
  %x = input : f32[4]
  %y = aten.sin(%x) : f32[4]
  return %y
}
"""
RESULT = INPUT.replace("sin", "cos")
HEAD = "regraft 1\nrules: my.rules\n"


@pytest.fixture
def cases(tmp_path):
    """Writes a file of cases beside rules that turn a sine into a cosine."""
    (tmp_path / "sub").mkdir()
    rules = "rule turn: aten.sin(x) => aten.cos(x)\nrule idle: aten.tan(x) => x\n"
    (tmp_path / "sub/my.rules").write_text(rules)
    (tmp_path / "sub/in.graph").write_text("regraft 1\n" + INPUT)

    def write(text):
        (tmp_path / "sub/a.cases").write_text(HEAD + text)
        return tmp_path / "sub/a.cases"

    return write


def test_every_standard_rule_fires_in_one_case_and_must_not_in_another(command, root):
    printed = command("test", root / "tests/golden", "--coverage").stdout
    assert (
        "Every rule fires in some case.\nEvery rule has a case where it must not fire." in printed
    )
    named = "".join(file.read_text() for file in (root / "tests/golden").rglob("*.cases"))
    assert [
        f.stem for f in (root / "rules").glob("*.rules") if f"rules: {f.stem}" not in named
    ] == []


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (
            f"--- input\n{INPUT}--- expected\n{INPUT}",
            "-  %y = aten.sin(%x) : f32[4]\n+  %y = aten.cos(",
        ),
        ("--- input in.graph", "nothing is expected yet"),
        ("--- input in.graph\n--- expected gone.graph", "nothing is expected yet"),
    ],
)
def test_a_wrong_expectation_fails_until_it_is_updated(command, cases, case, message):
    cases(f"=== one\n{case}")
    assert message in command("test", status=1).stdout
    assert "1 updated" in command("test", "--update").stdout
    assert command("test").stdout == "1 passed\n"


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("fires: idle\n--- input in.graph", "a.cases:4:8: error: rule 'idle' did not fire"),
        ("never: turn\n--- input in.graph", "rule 'turn' fired"),
        ("never: trun\n--- input in.graph", "did you mean 'turn'?"),
        ("--- input in.graph\n--- unchanged", "the rules change the graph"),
        ("--- input in.graph\n--- error", "the rules raise no error"),
        ("--- input gone.graph\n--- error", "cannot read the file"),
        ("--- input in.graph\n--- expected in.graph", "would overwrite the input"),
        (f"rules: gone.rules\n--- input in.graph\n--- expected\n{RESULT}", "cannot read the file"),
        ("--- input\n" + INPUT.replace("(%x)", "(%z)"), "a.cases:7:17: error: %z is not defined"),
    ],
)
def test_an_update_does_not_hide_these_failures(command, cases, case, message):
    file = cases(f"=== one\n{case}")
    before = file.read_text()
    assert message in command("test", "--update", status=1).stdout
    assert file.read_text() == before


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_an_update_touches_only_the_expectations(command, cases, saved):
    text = HEAD + (
        "--- input in.graph\n\n=== née\n--- expected\n{}\n# On the next case.\n=== skipped\n\n"
        "=== née again\noption: colour=red  # no such option\n--- error{}"
    )
    file = cases("")
    file.write_bytes(saved(text.format(INPUT, "")).encode())
    command("test", "--update", "-k", "née")
    error = "\nerror: no given rule set has an option 'colour'\n"
    assert file.read_bytes().decode() == saved(text.format(RESULT, error))


def test_the_spelling_of_an_expectation_does_not_count(command, cases):
    spelt = RESULT.replace("  ", "\t").replace("(%x)", "( self=%x )").replace("\n", "  # yes\n")
    cases(f"=== one\n--- input\nregraft 1\n{INPUT}--- expected\n{spelt}")
    command("test")


def test_an_update_that_is_cut_short_leaves_the_file_whole(command, cases):
    file = cases("".join(f"=== case {n}\n--- input in.graph\n" for n in range(100)))
    before = file.read_bytes()

    def end_in_mid_write():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 100,) * 2)

    assert command("test", "--update", status=None, preexec_fn=end_in_mid_write).returncode < 0
    assert file.read_bytes() == before
    assert sorted(os.listdir(file.parent)) == ["a.cases", "in.graph", "my.rules"]


def test_junit_and_coverage(command, cases, tmp_path):
    name = '<b> & "é" \x1b]]>'
    cases(f"--- input in.graph\n=== good\n--- expected\n{RESULT}=== {name}\n--- unchanged\n")
    (tmp_path / "broken.cases").write_text("regraft 1\n")
    printed = command("test", "--junit", "out.xml", "--coverage", status=1).stdout
    assert "No case fires these rules:\n  sub/my.rules: idle\n" in printed
    assert printed.endswith("1 passed, 2 failed\n")

    broken, suite = ElementTree.parse(tmp_path / "out.xml").getroot()
    assert (broken.get("failures"), suite.get("tests"), suite.get("failures")) == ("1", "2", "1")
    assert [case.get("name") for case in suite] == ["good", name.replace("\x1b", "\\x1b")]
    assert "+  %y = aten.cos" in suite[1].find("failure").text


def test_running_nothing_is_a_failure(command, cases):
    assert "there is no .cases file" in command("test", status=1).stderr
    cases("=== one\n--- input in.graph")
    assert "no case has 'two'" in command("test", "-k", "two", status=1).stderr


def test_a_failure_is_in_colour_on_a_terminal(on_terminal, cases):
    cases("=== one\n--- input in.graph\n--- unchanged")
    assert "\x1b[31m-  %y = aten.sin(%x) : f32[4]\x1b[0m" in on_terminal("test")
