"""`regraft run` and `regraft capture`."""

import json

import pytest
import safetensors.torch
import torch
from torch import nn


def test_run_computes_the_step_on_given_inputs(command, root, tmp_path):
    weight = torch.randn(64, 32)
    xs, dys = [torch.randn(5, 32) for _ in range(3)], [torch.randn(5, 64) for _ in range(3)]
    given = {f"x/{r}": xs[r] for r in range(3)} | {f"dy/{r}": dys[r] for r in range(3)}
    safetensors.torch.save_file(given | {"fc.weight": weight}, tmp_path / "in.safetensors")
    sharded = command("rewrite", root / "docs/examples/linear.graph", "-rzero3", "-Dworld=3").stdout

    printed = command("run", "-", "--inputs", "in.safetensors", "-o", "out", input=sharded).stdout
    assert "rank 2: grad.fc.weight : f32[64, 32], mean" in printed
    results = safetensors.torch.load_file(tmp_path / "out")
    mean = sum(dy.T @ x for x, dy in zip(xs, dys, strict=True)) / 3
    for rank in range(3):
        torch.testing.assert_close(results[f"output.0/{rank}"], xs[rank] @ weight.T)
        torch.testing.assert_close(results[f"grad.fc.weight/{rank}"], mean)


def test_run_seeds_a_graph_and_its_rewritten_form_alike(command, forked, root):
    graph = root / "rules/samples/step.graph"
    printed = [
        forked("run", "-", "--ranks", 2, input=command("rewrite", graph, *rules).stdout).stdout
        for rules in (["-rddp"], ["-rzero3", "-Dworld=2", "-Dmin_shard_bytes=0"])
    ]
    assert "rank 1: grad.table.weight" in printed[0]
    assert printed[0] == printed[1]


def test_a_failing_rank_ends_the_run_with_its_error(command):
    graph = "regraft 1\ngraph g {\n%x = input : f32[2]\n%y = aten.view(%x, [3]) : f32[3]\nreturn\n}"
    assert "while running %y" in command("run", "-", "--ranks", 2, input=graph, status=1).stderr


@pytest.mark.slow
def test_capture_from_a_config_needs_no_memory_for_weights(command, tmp_path):
    config = {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 4_000_000}
    (tmp_path / "config.json").write_text(json.dumps(config))
    command("capture", "config.json", "--dynamic", "--dtype", "bf16", "-o", "llama.graph")
    text = (tmp_path / "llama.graph").read_text()
    assert 'param "lm_head.weight" : bf16[4000000, 4096]' in text
    assert "%input_ids = input : i64[1, s0]" in text
    assert "bf16[62500, 4096]" in command("rewrite", "llama.graph", "-rzero3", "-Dworld=64").stdout


def test_capture_from_an_exported_program(forked, tmp_path):
    shapes = ({0: torch.export.Dim.AUTO},)
    program = torch.export.export(nn.Linear(4, 3), (torch.ones(5, 4),), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "model.pt2")
    text = forked("capture", "model.pt2").stdout
    assert 'param "weight" : f32[3, 4]' in text
    assert "input : f32[s0, 4]" in text
    assert "grad %bias" in text


def test_capture_from_a_function(forked, tmp_path):
    source = (
        "import torch\nprint('hi')\ndef build(): return torch.nn.Linear(4, 3), torch.ones(2, 4)"
    )
    (tmp_path / "model.py").write_text(source)
    assert forked("capture", "model.py:build").stdout.startswith("regraft 1\ngraph step")
    assert "--dynamic is for" in forked("capture", "model.py:build", "--dynamic", status=1).stderr
    assert "has no function 'gone'" in forked("capture", "model.py:gone", status=1).stderr


GATE = """
import torch
class Gate(torch.nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            scale = x.mean()
        return super().forward(x) * scale
def build():
    x = torch.ones(5, 4)
    torch._dynamo.mark_dynamic(x, 0)
    return Gate(4, 3), x
"""


@pytest.mark.parametrize(
    ("stage", "holds"),
    [
        ("layout", '%bias = param "bias" : f32[3]\n  return\n'),
        ("capture", 'dynamo.call("linear"'),
        ("forward", "aten.linear(%x, %weight, %bias) : f32[s0, 3]"),
    ],
)
def test_capture_writes_the_graph_of_a_stage(forked, tmp_path, stage, holds):
    (tmp_path / "model.py").write_text(GATE)
    text = forked("capture", "model.py:build", "--stage", stage).stdout
    assert f"(stage={stage}" in text
    assert holds in text.replace("%input_0", "%x")
    if stage == "forward":
        assert text.count("\ngraph ") == 2  # one of them is what runs under no_grad
        assert "output.0 : f32[4, 3]" in forked("run", "-", "--graph=forward1", input=text).stdout
