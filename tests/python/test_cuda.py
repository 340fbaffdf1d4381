"""What only a GPU has: its executor, attention kernels, device guards and memory."""

import copy
import json

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import models
import regraft
from models import WIDTH, Pair, next_token, squared
from ranks import SHARD_ALL, on_ranks, train_like_one_process, whole
from regraft._config.rules import load_rules
from regraft._runtime import CommContext, Program
from test_scheduling import SCHEDULED, within_budget

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def train_llama(rules):
    model = train_like_one_process(lambda: models.llama().cuda(), next_token, rules)
    report = regraft.report(model)
    assert report.uncompiled == []
    assert all("@cuda:0" in graph and "comm.all_gather" in graph for graph in report.graphs)


def test_llama_without_a_process_group():
    train_llama([*SCHEDULED, "simplify", "fuse"])


def test_llama_on_gloo_ranks():
    on_ranks(2, on_the_first_gpu, train_llama, SCHEDULED)


def test_the_command_runs_a_sharded_step_as_on_the_cpu(command, root, tmp_path):
    world = min(torch.cuda.device_count(), 2)
    sets = ["-rzero3", "-rschedule", f"-Dworld={world}", "-Dmin_shard_bytes=0"]
    graph = command("rewrite", root / "rules/samples/models/llama.graph", *sets).stdout
    for device in ("cpu", "cuda"):
        command("run", "-", "--device", device, "-o", device, input=graph)
    results = (safetensors.torch.load_file(tmp_path / device) for device in ("cuda", "cpu"))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", ["plain", "checkpointed"])
def test_the_peak_is_within_the_budget(kind):
    on_ranks(2, within_budget, kind, "cuda", backend="nccl")


def on_the_first_gpu(function, *arguments):
    torch.cuda.set_device(0)
    function(*arguments)


def accumulate_in_bf16(file):
    torch.manual_seed(0)
    reference = models.llama().cuda()
    options = SHARD_ALL | {"reduce_dtype": "bf16"}
    model = regraft.compile(
        copy.deepcopy(reference), [*SCHEDULED, "mixed_precision"], options=options
    )
    with regraft.profile(model, save=file):
        for trained in (reference, model):
            with regraft.no_sync(model):
                for _ in range(3):
                    next_token(trained, torch.Generator()).backward()
            next_token(trained, torch.Generator()).backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert (whole(ours.grad) - theirs.grad).norm() < 0.03 * theirs.grad.norm()
    assert json.loads(file.read_text())["hardware"]["flops"] > 1e12


def test_mixed_precision_accumulation_and_profile(tmp_path):
    on_ranks(2, accumulate_in_bf16, tmp_path / "p.json", backend="nccl")


def train_on_inductor():
    train_like_one_process(
        lambda: models.llama(layers=1).cuda(), next_token, SCHEDULED, steps=2, executor="inductor"
    )


def test_inductor_as_the_executor():
    on_ranks(2, train_on_inductor, backend="nccl")


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_fused_attention(kernel):
    def attend(x):
        return nn.functional.scaled_dot_product_attention(x, x.sin(), x.cos(), is_causal=True)

    backend = regraft.backend()
    compiled = torch.compile(attend, backend=backend)
    for length in (32, 48):  # the second graph is symbolic
        x = torch.randn(2, 2, length, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        with sdpa_kernel(getattr(SDPBackend, f"{kernel.upper()}_ATTENTION")):
            outputs = [function(x) for function in (compiled, attend)]
            gradients = [torch.autograd.grad(y.square().sum(), x) for y in outputs]
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*gradients, atol=0.05, rtol=0.05)
    assert f"_{kernel}_attention_backward" in regraft.report(backend).graphs[-1]


def test_an_idle_guard_is_dropped():
    def guarded(m, x):
        with torch.cuda.device(0):
            return m.b(m.a(x))

    report = regraft.report(train_like_one_process(lambda: Pair(guarded).cuda(), squared))
    assert report.fired["drop_idle_guard"] == 1
    assert report.uncompiled == []


def test_a_guard_that_is_needed_stays():
    def guarded(m, x):
        with torch.cuda.device(0):
            return m.b(m.a(x) + torch.ones(WIDTH, device="cuda"))

    model = train_like_one_process(lambda: Pair(guarded).cuda(), squared)
    assert "device.enter(0)" in regraft.report(model).graphs[0]


def test_the_executor_runs_a_guard():
    text = """regraft 1
    graph g {
      %before = device.enter(0) : int
      %ones = aten.ones([2], device=cuda) : f32[2]@cuda:0
      device.restore(%before)
      return %before, %ones
    }"""
    program = Program(load_rules([]).read("guard.graph", text), "g", True)
    before, ones = program.forward([], CommContext({}))
    assert (before, ones.device, ones.tolist()) == (0, torch.device("cuda:0"), [1, 1])
