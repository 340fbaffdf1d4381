"""`regraft plan`, on a step whose course can be worked out by hand."""

import json

import pytest

MIB = 2**20
# Each product takes 1 s, each collective 0.5 s on the link, and copies take no time.
MACHINE = ["world=2", f"flops={2 * 8 * 512 * 512}", f"link_bandwidth={MIB}"]
MACHINE += ["link_latency=1e-12", "memory_bandwidth=1e17"]


@pytest.fixture
def plan(command, root):
    def run(*arguments, **options):
        defined = [word for option in MACHINE for word in ("-D", option)]
        graph = root / "rules/samples/layers.graph"
        return command("plan", graph, "-r", "zero3", *defined, *arguments, **options)

    return run


@pytest.mark.parametrize(
    ("arguments", "collectives", "exposed"),
    [
        ([], 8, 8),
        # The first gather, the first of backward behind a reduction, and the last reduction.
        (["-r", "schedule", "-D", "memory_budget=min"], 8, 4),
        (["-r", "schedule"], 6, 2),
    ],
)
def test_times(plan, arguments, collectives, exposed):
    figures = json.loads(plan(*arguments, "--json", "-").stdout)
    assert sum(figures["collectives"].values()) == collectives
    assert figures["link_seconds"] == pytest.approx(0.5 * collectives)
    assert figures["exposed_seconds"] == pytest.approx(0.5 * exposed)
    assert figures["step_seconds"] == pytest.approx(8 + 0.5 * exposed)


def test_the_table_and_the_trace_say_that_they_are_predictions(plan, tmp_path):
    table = plan("--trace", "trace.json", "--json", "plan.json").stdout
    assert table.startswith("Predicted for one rank, not measured.")
    figures = json.loads((tmp_path / "plan.json").read_text())
    assert figures["resident_bytes"] == 3 * 3 * MIB // 2
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert "predicted" in events[0]["args"]["name"]
    assert max(e["args"]["bytes"] for e in events if e["ph"] == "C") == figures["peak_bytes"]
    assert [round(e["dur"]) for e in events if e["name"] == "aten.mm"] == [1_000_000] * 8


def test_a_profile_replaces_the_formulas(plan, tmp_path):
    operators = {"aten.mm(f32[8, 512], f32[512, 512])": 2}
    text = json.dumps(
        {"regraft_profile": 1, "operators": operators, "outside_seconds": 10}, indent="\t"
    )
    (tmp_path / "p.json").write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())
    figures = json.loads(plan("--profile", "p.json", "--json", "-").stdout)
    assert figures["measured_calls"] == 3
    assert figures["step_seconds"] == pytest.approx(8 + 3 + 4 + 10)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"regraft_profile": 1,\n ]', "p.json:2:2: error: a profile is JSON"),
        ("[]", '"regraft_profile": 1'),
        ('{"regraft_profile": 2}', "format 1 only"),
        ('{"regraft_profile": 1, "operators": {"a": -1}}', "1:38: error: this must be a number"),
        ('{"regraft_profile": 1, "hardware": {"flop": 1}}', "did you mean 'flops'"),
        ("[" * 100_000, "does not nest this deep"),
    ],
    ids=range(6),
)
def test_a_bad_profile_is_refused(plan, tmp_path, text, message):
    (tmp_path / "p.json").write_text(text)
    assert message in plan("--profile", "p.json", status=1).stderr


def test_a_symbolic_size_needs_a_number(command, root):
    graph = root / "rules/samples/step.graph"
    assert "--size s0=" in command("plan", graph, status=1).stderr
    assert "names no symbol" in command("plan", graph, "--size=s=3", status=1).stderr
    assert "the set 'budget'" in command("plan", graph, "-Dmemory_budget=min", status=1).stderr
    assert command("plan", graph, "-rzero3", "-Dreplicas=3", status=1).stderr.count("error:") == 1
    small, large = (
        json.loads(command("plan", graph, "--size", f"s0={size}", "--json", "-").stdout)
        for size in (1, 1000)
    )
    assert small["peak_bytes"] < 1000 * 37 * 4 < large["peak_bytes"]


@pytest.mark.parametrize(
    "words",
    [
        "-rzero3",
        "-rzero3 -Dreplicas=2",
        "-rzero3 -rmixed_precision -Dreduce_dtype=bf16",
        "-rzero3 -rno_sync -Dlink_latency=1e-7",
        "-rzero3 -rdocs/examples/gather_8bit.rules",
        "-rzero2",
        "-rddp",
    ],
)
@pytest.mark.parametrize("sample", ["step", "layers"])
def test_every_budget_from_the_least_is_kept(command, root, sample, words):
    def peak(budget, status=0):
        job = [
            f"rules/samples/{sample}.graph",
            "-rschedule",
            *words.split(),
            *["--size=s0=9"] * (sample == "step"),
            "-Dworld=4",
        ]
        done = command(
            "plan", *job, f"-Dmemory_budget={budget}", "--json=-", cwd=root, status=status
        )
        return done.stderr if status else json.loads(done.stdout)["peak_bytes"]

    least = peak("min")
    assert f"the least that it fits is {least} " in peak(least - 1, status=1)
    for budget in range(least, 2 * least, least // 7):
        assert peak(budget) <= budget
