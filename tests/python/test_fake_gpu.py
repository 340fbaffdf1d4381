"""The graph that a GPU would get, from fake CUDA tensors on one rank of a fake group of eight."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

import models
import regraft
from test_device_guards import DOUBLE

pytestmark = pytest.mark.skipif(torch.backends.cuda.is_built(), reason="it needs a CPU's PyTorch")
LAYERS, WIDTH, INNER = 6, 1024, 4096
LAYER_ELEMENTS = 3 * WIDTH * INNER + 2 * WIDTH * (WIDTH + WIDTH // 4)


def choose_kernel(
    q, k, v, mask=None, dropout=0.0, is_causal=False, *, scale=None, enable_gqa=False
):
    """In the place of PyTorch's choice, which asks the GPU."""
    aten = torch.ops.aten
    if mask is None:
        return aten._scaled_dot_product_flash_attention(q, k, v, dropout, is_causal, scale=scale)[0]
    low, zero = (torch.scalar_tensor(n, dtype=q.dtype, device=q.device) for n in (-torch.inf, 0.0))
    bias = torch.where(mask, zero, low).expand(*q.shape[:3], -1)
    return aten._scaled_dot_product_efficient_attention(
        q, k, v, bias, True, dropout, is_causal, scale=scale
    )[0]


def capture_steps():
    library = torch.library.Library("aten", "IMPL")
    library.impl("scaled_dot_product_attention", choose_kernel, "AutogradCUDA")
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    with torch.device("meta"):
        model = models.llama(WIDTH, INNER, LAYERS, (16, 4))
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in model.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(torch.empty(parameter.shape, device="cuda:0")))
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, torch.empty(buffer.shape, device="cuda:0"))
        ids, mask = (torch.ones(1, 32, dtype=torch.int64, device="cuda:0") for _ in range(2))
        torch.set_autocast_enabled("cuda", True)  # torch.autocast would look for a GPU
        torch.set_autocast_dtype("cuda", torch.bfloat16)
        graphs = [
            regraft.capture(model, input_ids=ids, labels=ids, attention_mask=m)
            for m in (None, mask)
        ]
    print(json.dumps([dist.get_world_size(), *graphs]))


def run(command, graph, world, *words):
    sets = ["-rattention", "-rzero3", "-rschedule", f"-Dworld={world}", "-Dmemory_budget=min"]
    return subprocess.check_output(["regraft", command, "-", *sets, *words], input=graph, text=True)


def test_a_step_under_autocast():
    doubles = f"{DOUBLE} {DOUBLE.with_name('libcuda_build_double.so')}"
    printed = subprocess.check_output(
        [sys.executable, __file__], env=os.environ | {"LD_PRELOAD": doubles}
    )
    world, plain, padded = json.loads(printed)
    graph = run("rewrite", plain, world)

    calls = re.findall(r"= aten\._scaled_dot_product_(\w+)\(%\w+, %(\w+), (.*?)\) :", graph)
    assert [kernel for kernel, *_ in calls] == ["flash_attention"] * LAYERS + [
        "flash_attention_backward"
    ] * LAYERS
    for _, keys, others in calls[:LAYERS]:
        assert "is_causal=true" in others
        assert re.search(rf"%{keys} = .* : bf16\[1, 4, 32, 64\]@cuda:0", graph)
    assert "bool[1, 1, 32, 32]" not in graph
    masked = re.findall(r"= aten\._scaled_dot_product_efficient.*", run("rewrite", padded, world))
    assert len(masked) == 2 * LAYERS
    assert all(re.search(r"(is_causal=|\], )true, scale=", call) for call in masked)

    gathers = re.findall(r"= comm\.all_gather\w*\(.*_proj_weight.*", graph)
    assert len(gathers) > 2 * LAYERS
    assert all("world=8" in line and "dtype=bf16" in line and "@cuda:0" in line for line in gathers)
    assert not re.search(rf"= aten\._to_copy\(.*: bf16\[{INNER}, {WIDTH}\]", graph)

    # Weights, gradients and Adam's state are sharded. Beside them lies less than one layer in f32.
    for ranks_in_all in (world, 8 * world):
        peak = json.loads(run("plan", plain, ranks_in_all, "--json", "-"))["peak_bytes"]
        sharded = 16 * LAYERS * LAYER_ELEMENTS / ranks_in_all
        assert 0.75 * sharded < peak < sharded + 4 * LAYER_ELEMENTS


if __name__ == "__main__":
    capture_steps()
