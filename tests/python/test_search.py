"""`regraft plan` on pipelines, and its search."""

import json

import pytest
import torch

import regraft
from models import llama

# Each product of the sample takes a second for the whole batch, and all else no time.
MACHINE = [
    "-Dflops=384",
    "-Dlink_latency=1e-12",
    "-Dlink_bandwidth=1e17",
    "-Dmemory_bandwidth=1e17",
]


def layers(count):
    """A chain of products with a summed output."""
    lines = [f'%w{i} = param "layers.{i}.weight" : f32[4, 4]' for i in range(count)]
    lines += ["%x0 = input : f32[12, 4]"]
    lines += [
        f'%x{i + 1} = aten.mm(%x{i}, %w{i}) : f32[12, 4] {{module="layers.{i}"}}'
        for i in range(count)
    ]
    lines += [
        f"%y = aten.exp(%x{count}) : f32[12, 4]",
        "%loss = aten.sum(%y) : f32[]",
        "return %loss",
        "backward:",
        "%t = input : f32[]",
    ]
    lines += [f"%g{count} = aten.mul.Tensor(%y, %t) : f32[12, 4]"]
    for i in reversed(range(count)):
        lines += [f"%wt{i} = aten.t(%w{i}) : f32[4, 4]", f"%xt{i} = aten.t(%x{i}) : f32[4, 12]"]
        lines += [f"%g{i} = aten.mm(%g{i + 1}, %wt{i}) : f32[12, 4]"]
        lines += [f"%dw{i} = aten.mm(%xt{i}, %g{i + 1}) : f32[4, 4]"]
    lines += [f"grad %w{i} = %dw{i}" for i in range(count)] + ["grad %x0 = %g0"]
    return "regraft 1\ngraph step {\n" + "\n".join(lines) + "\n}\n"


def test_a_schedule_has_the_bubble_that_its_timetable_says(command):
    def seconds(*sets):
        words = ["-Dmesh=pp:2", "-Dmicro_batches=4", *MACHINE, *(f"-r{name}" for name in sets)]
        plan = json.loads(command("plan", "-", *words, "--json=-", input=layers(4)).stdout)
        return plan["compute_seconds"], plan["step_seconds"]

    work, plain = seconds("pipeline_parallel")
    # The bubble is a micro-batch's six products, less the one that follows its last send.
    assert (work, plain) == pytest.approx((6, 6 + 5 / 4), rel=1e-3)
    assert seconds("pipeline_parallel", "zero_bubble")[1] < plain - 0.4


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    file, ids = tmp_path_factory.mktemp("deep") / "llama.graph", torch.zeros(2, 8).long()
    model = llama(width=64, inner=128, layers=14, heads=(4, 4))
    file.write_text(regraft.capture(model, input_ids=ids, labels=ids))
    return file


def test_what_it_lists_is_in_order_fits_and_is_what_plan_predicts(command, deep):
    given = ["-Dworld=2", "-Ddevice_memory=8MiB", "-Doptimizer_state=2"]
    found = json.loads(command("plan", deep, "--search", *given, "--json=-").stdout)
    paces = [each["batches_per_second"] for each in found["best"]]
    assert found["predicted"] and found["extrapolated"] and found["too_large"] > 0
    assert paces == sorted(paces, reverse=True)
    by_mesh = {each["options"]["mesh"]: each for each in found["best"]}
    assert {"dp_shard:2", "pp:2"} <= by_mesh.keys() and "dp_replicate:2" not in by_mesh
    for each in by_mesh.values():
        words = [f"-r{name}" for name in each["sets"]] + [
            f"-D{k}={v}" for k, v in each["options"].items()
        ]
        exact = json.loads(command("plan", deep, *words, "--json=-").stdout)
        assert each["peak_bytes"] <= 0.9 * 8 * 2**20
        assert each["peak_bytes"] == pytest.approx(exact["peak_bytes"], rel=0.1), each
        assert each["step_seconds"] == pytest.approx(exact["step_seconds"], rel=0.25), each


def test_the_table_says_that_it_predicts(command):
    printed = command("plan", "-", "--search", "-Dworld=2", input=layers(2)).stdout
    assert printed.startswith("Predicted, not measured.")
    assert "-r ddp -r schedule -D mesh=dp_replicate:2" in printed


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            ["-Dworld=2", "-Ddevice_memory=100"],
            "no mesh fits 90 of each rank's memory: the least",
        ),
        ([], "give -D world=N"),
        (["-Dmesh=tp:2"], "and no -D mesh"),
    ],
)
def test_a_search_that_cannot_end_well_says_why(command, words, message):
    assert message in command("plan", "-", "--search", *words, input=layers(2), status=1).stderr
