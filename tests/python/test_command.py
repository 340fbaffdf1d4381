"""The subcommands that the engine carries out itself."""

import itertools
import json
import os
import re
import shutil
import subprocess
from collections import Counter

import pytest


@pytest.fixture
def linear(root):
    return root / "docs/examples/linear.graph"


def test_output_diff_and_stats(command, linear, tmp_path):
    arguments = ("rewrite", linear, "-r", "zero3", "-D", "world=4")
    graph = command(*arguments).stdout
    diff = command(*arguments, "--diff", "-o", "out.graph", "--stats", "stats.json").stdout
    assert (tmp_path / "out.graph").read_text() == graph

    lines = diff.splitlines(keepends=True)[3:]
    assert "".join(line[1:] for line in lines if line[0] in " +") == graph
    assert "".join(line[1:] for line in lines if line[0] in " -") == linear.read_text()

    stats = json.loads((tmp_path / "stats.json").read_text())
    assert list(stats) == ["parse_seconds", "rewrite_seconds", "print_seconds", "fired"]
    assert stats["fired"]["gather_again"] == 1


@pytest.mark.parametrize(
    ("graph", "rules", "message"),
    [
        (
            "regraft 1\ngraph g {\n  %x = input f32[2]\n",
            "use ddp",
            "in.graph:3:14: error: expected ':'",
        ),
        (None, "\nrule r: aten.t(x) => y", "my.rules:2:22: error: 'y' is not bound"),
        (None, 'rule r: aten.t(_) => error "no"', "my.rules:1:22: error: no"),
    ],
)
def test_bad_input_leaves_the_output_as_it_was(command, linear, tmp_path, graph, rules, message):
    (tmp_path / "in.graph").write_text(graph or linear.read_text())
    (tmp_path / "my.rules").write_text(rules)
    (tmp_path / "out.graph").write_text("precious")
    done = command("rewrite", "in.graph", "-r", "my.rules", "-o", "out.graph", status=1)
    assert done.stderr.startswith(message)
    assert done.stdout == ""
    assert (tmp_path / "out.graph").read_text() == "precious"
    assert sorted(os.listdir(tmp_path)) == ["in.graph", "my.rules", "out.graph"]


def test_one_unwritable_output_leaves_the_other_as_it_was(command, linear, tmp_path):
    (tmp_path / "stats.json").write_text("precious")
    done = command("rewrite", linear, "--stats", "stats.json", "-o", "gone/out.graph", status=1)
    assert "gone/out.graph: error: cannot write" in done.stderr
    assert (tmp_path / "stats.json").read_text() == "precious"
    assert os.listdir(tmp_path) == ["stats.json"]


def test_rewriting_in_place_keeps_a_link_and_its_mode(command, linear, tmp_path):
    real = shutil.copy(linear, tmp_path / "real.graph")
    real.chmod(0o640)
    (tmp_path / "link.graph").symlink_to(real)
    command("rewrite", "link.graph", "-r", "ddp", "-o", "link.graph")
    assert "comm.all_reduce" in real.read_text()
    assert real.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    "arguments",
    [
        (),
        ("frob",),
        ("rewrite",),
        ("check",),
        ("rewrite", "-", "-D", "world"),
        ("run", "--frob"),
        ("verify",),
        ("rewrite", "-", "-o", "my.rules"),
        ("explain", "-"),
        ("view", "-", "-o", "a.png"),
        ("rewrite", "-", "--max-firings", "-1"),
        ("rewrite", "-", "--steps", "--diff"),
    ],
)
def test_wrong_usage_has_status_2(command, arguments):
    assert command(*arguments, status=2).stderr


def test_missing_things_are_named(command, linear):
    assert "gone.graph: error: cannot read" in command("rewrite", "gone.graph", status=1).stderr
    assert "did you mean 'zero3'?" in command("rewrite", linear, "-r", "zeor3", status=1).stderr
    no_python = os.environ | {"REGRAFT_PYTHON": "absent"}
    assert "needs Python" in command("run", linear, status=1, env=no_python).stderr


def test_the_order_of_the_sets_does_not_matter(command, root):
    graph = root / "rules/samples/step.graph"
    orders = itertools.permutations(["-rzero3", "-rbucket", "-rsimplify", "-rprefetch"])
    assert len({command("rewrite", graph, "-Dworld=2", *order).stdout for order in orders}) == 1


def test_check_prints_the_order(command, linear):
    order = command("check", "zero3", "simplify", linear).stdout
    assert order.index("choose_shards") < order.index("cancel_neg") < order.index("release")


def test_a_rule_may_name_an_operator_that_only_the_graph_declares(command, tmp_path):
    (tmp_path / "my.rules").write_text("rule r: my.f(x) => aten.sin(x)")
    header = "regraft 1\nop my.f(Tensor x) -> Tensor is pure\n"
    graph = header + "graph g {\n%x = input : f32[2]\n%y = my.f(%x) : f32[2]\nreturn %y\n}"
    assert "%y = aten.sin(%x)" in command("rewrite", "-", "-r", "my.rules", input=graph).stdout


def test_the_command_links_neither_libtorch_nor_python():
    libraries = subprocess.check_output(["ldd", shutil.which("regraft")], text=True)
    assert "libstdc++" in libraries
    assert not any(f"lib{name}" in libraries for name in ("torch", "c10", "python"))


def test_the_steps_apply_as_patches_and_lead_to_the_result(command, root, tmp_path):
    arguments = ("rewrite", root / "rules/samples/step.graph", "-rzero3", "-rsimplify", "-Dworld=2")
    printed = command(*arguments, "--steps", "-o", "result", "--stats", "stats").stdout
    _, *parts = re.split(
        r"^firing \d+: rule '(\w+)' \(\S+\.rules:\d+\) at %\w+\n", printed, flags=re.M
    )
    assert Counter(parts[::2]) == json.loads((tmp_path / "stats").read_text())["fired"]

    lines = command(*arguments[:2]).stdout.splitlines()
    for diff in parts[1::2]:
        for start, hunk in re.findall(r"^@@ \S+ \+(\d+),\d+ @@\n((?:[-+ ].*\n)*)", diff, re.M):
            old, new = (
                [line[1:] for line in hunk.splitlines() if line[0] != sign] for sign in "+-"
            )
            place = slice(int(start) - 1, int(start) - 1 + len(old))
            assert lines[place] == old
            lines[place] = new
    assert lines == (tmp_path / "result").read_text().splitlines()


def test_a_rewrite_can_be_bisected(command, linear, tmp_path):
    arguments = ("rewrite", linear, "-rzero3", "-Dworld=2")
    assert "comm.release" in command(*arguments).stdout
    assert "comm.release" not in command(*arguments, "--disable", "release").stdout
    assert "did you mean 'release'?" in command(*arguments, "--disable", "relase", status=1).stderr

    stopped = command(*arguments, "--max-firings", 2)
    assert stopped.stdout.count("comm.all_gather") == 1
    assert "stopped after firing 2: rule 'shard'" in stopped.stderr
    assert "ended after 6 firings" in command(*arguments, "--max-firings", 99).stderr

    (own := tmp_path / "own.graph").write_text(text := command("rewrite", linear).stdout)
    command("rewrite", own, *arguments[2:], "--max-firings", 2, "-o", own, status=1)
    assert own.read_text() == text


def test_fmt_changes_only_what_it_should(command, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/a.rules").write_bytes("\ufeff# café\r\nrule  r:aten.t(x)=>x".encode())
    (tmp_path / "broken.rules").write_text("rule r aten.t(x)")
    assert "+rule r: aten.t(x) => x" in command("fmt", "--check", "sub", status=1).stdout
    assert "broken.rules:1:8: error" in command("fmt", status=1).stderr
    assert (tmp_path / "broken.rules").read_text() == "rule r aten.t(x)"
    assert (
        tmp_path / "sub/a.rules"
    ).read_bytes() == "\ufeff# café\r\nrule r: aten.t(x) => x\r\n".encode()
    command("fmt", "--check", "sub")
    assert command("fmt", "-", input="use  ddp").stdout == "use ddp\n"


def test_every_command_has_help_with_an_example(command):
    names = re.findall(r"^  ([a-z]+) ", command("--help").stdout, re.MULTILINE)
    assert len(names) == 14
    for name in names:
        assert re.search(rf"Example: (.*\| )?regraft {name} ", command(name, "--help").stdout)


def test_only_a_terminal_gets_colour_and_progress(command, on_terminal, linear):
    arguments = ("rewrite", linear, "-rzero3", "--diff")
    shown = on_terminal(*arguments)
    assert "rewriting…\r\x1b[K" in shown
    assert "\x1b[32m+  comm.release" in shown
    assert "\x1b[32m" not in on_terminal(*arguments, NO_COLOR="1")
    piped = command(*arguments)
    assert "\x1b" not in piped.stdout + piped.stderr
