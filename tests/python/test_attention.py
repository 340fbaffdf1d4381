"""The `attention` set in Hugging Face models, on a GPU if there is one."""

import copy
import re

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import regraft
from conftest import slow
from models import DEVICE, VOCABULARY

GPU = DEVICE == "cuda"
LAYERS = 2


def decoder(family="llama", **settings):
    sizes = {"hidden_size": 64, "intermediate_size": 24, "num_hidden_layers": LAYERS}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=VOCABULARY, initializer_range=0.1, **sizes, **heads, **settings
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).to(DEVICE)


def places(length):
    return torch.arange(length, device=DEVICE).expand(2, -1)


def padded_right(length):
    return {"attention_mask": (places(length) < places(2)[:1].T * 3 + length - 3).long()}


def padded_left(length):
    return {"attention_mask": padded_right(length)["attention_mask"].flip(1)}


def packed(length):
    return {"position_ids": places(length) % 4}


def kernels_after_training(reference, others=lambda length: {}, lengths=(16, 11)):
    """Each forward kernel's call in the graph, whose length is symbolic if there are two."""
    model = regraft.compile(copy.deepcopy(reference), [], dynamic=len(lengths) > 1)
    for length in lengths:
        ids = torch.randint(VOCABULARY, (2, length), device=DEVICE)
        inputs = others(length)
        real = inputs.get("attention_mask", torch.ones_like(ids)).bool()
        outcomes = []
        for each in (model, reference):
            with torch.autocast(DEVICE, torch.bfloat16, GPU):
                logits = each(input_ids=ids, **inputs).logits[real].float()
            outcomes.append([logits, *torch.autograd.grad(logits.sin().sum(), each.parameters())])
        for ours, theirs in zip(*outcomes, strict=True):
            assert (ours - theirs).norm() <= (0.04 if GPU else 1e-5) * theirs.norm()
    report = regraft.report(model)
    assert report.uncompiled == []
    forward = report.graphs[-1].partition("backward:")[0]
    calls = re.findall(r"= aten\._scaled_dot_product\w+\((.*?)\) :", forward)
    assert len(calls) == LAYERS
    return forward, calls, report.fired


@pytest.mark.parametrize("kind", ["plain", slow("cached"), "checkpointed"])
def test_a_causal_mask_and_repeated_heads_go(kind):
    model = decoder(use_cache=kind == "cached")
    if kind == "checkpointed":
        model.gradient_checkpointing_enable()
        model.disable_input_require_grads()
    forward, calls, _ = kernels_after_training(model)
    assert all("is_causal=true" in call for call in calls)
    assert not re.search(r"bool\[\d, 1,|\[2, 2, 2, ", forward)


@pytest.mark.parametrize("others", [slow(padded_right), padded_left, slow(packed)])
@pytest.mark.parametrize("kernel", ["cudnn", "efficient"] if GPU else ["flash"])
def test_a_mask_that_says_more_stays_once_and_the_future_is_skipped(others, kernel):
    with sdpa_kernel(getattr(SDPBackend, f"{kernel.upper()}_ATTENTION")):
        forward, calls, fired = kernels_after_training(decoder(use_cache=False), others)
    assert all("is_causal=true" in call for call in calls)
    assert forward.count("aten.where") == 1
    assert "attend_causally" not in fired


@pytest.mark.parametrize(("window", "stays"), [(15, True), (16, False)])
def test_a_window_stays_if_it_is_shorter_than_the_sequence(window, stays):
    model = decoder("mistral", sliding_window=window, use_cache=False)
    forward, calls, _ = kernels_after_training(model, lengths=[16])
    assert all("is_causal=true" in call for call in calls)
    assert ("aten.where" in forward) == stays


def causal(x):
    steps = torch.arange(x.shape[2], device=x.device)
    return steps[None, None, None] <= steps[None, None, :, None]


def written_in_another_region(x):
    mask = causal(x)
    with torch.no_grad():
        mask[..., 0, -1] = True
    return mask


def shuffled(x):
    steps = torch.arange(x.shape[2], device=x.device).view(2, -1).t().reshape(-1)
    return steps[None] <= steps[:, None]


def shifted(x):
    steps = torch.arange(x.shape[2], device=x.device)
    return steps[None] <= (steps + 1)[:, None]


def by_positions(x, turn=lambda positions: positions):
    steps = torch.arange(x.shape[2], device=x.device)
    positions, row = turn(steps[None]), steps[:1, None, None, None]
    return positions[row, steps[None, None, None]] <= positions[row, steps[None, None, :, None]]


class Attends(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.mask = mask

    def forward(self, x):
        mask = self.mask(x)
        with torch.no_grad():
            keys = x.sin()
        return functional.scaled_dot_product_attention(x, keys, x.cos(), mask)


@pytest.mark.parametrize(
    "mask",
    [
        causal,
        by_positions,
        lambda x: by_positions(x, lambda positions: positions % 4),
        written_in_another_region,
        shuffled,
        shifted,
        lambda x: causal(x).mT,
        lambda x: causal(x[:, :, :1]).expand(-1, -1, 6, 6),
        lambda x: causal(x) | (x[..., :6] > 0),
    ],
)
def test_only_the_causal_mask_is_taken_for_it(mask):
    x = torch.randn(1, 2, 6, 8, device=DEVICE)
    model = regraft.compile(Attends(mask), [])
    torch.testing.assert_close(model(x), Attends(mask)(x))
    assert ("is_causal=true" in regraft.report(model).graphs[0]) == (mask in (causal, by_positions))
