"""Tensor and sequence parallelism on live models."""

import copy
import dataclasses
import random
import re
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import regraft
from conftest import slow
from models import VOCABULARY, llama, padded_tokens
from ranks import (
    SHARD_ALL,
    assert_same_weights,
    collectives,
    on_ranks,
    train_like_one_process,
    whole,
)


def even_llama():
    return llama(inner=24)


def checkpointed_qwen():
    """Its projections have biases."""
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(vocab_size=VOCABULARY, use_cache=False, **sizes, **heads)
    model = transformers.Qwen2ForCausalLM(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter)
    model.gradient_checkpointing_enable()
    model.disable_input_require_grads()
    return model


def among_the_batchs_ranks(model):
    """The collectives of forward and of backward, in each graph."""
    pattern = re.compile(r'= comm\.(all_\w+)\(.*group="model"')
    halves = (graph.split("backward:") for graph in regraft.report(model).graphs)
    return [tuple(map(pattern.findall, pair)) for pair in halves]


def split_weights(build, extra):
    model = train_like_one_process(build, padded_tokens, ["tensor_parallel", *extra], {}, sharing=2)
    for forward, backward in among_the_batchs_ranks(model):
        assert forward == ["all_reduce"] * 4
        assert set(backward) == {"all_reduce"}
    attention = model.model.layers[0].self_attn
    assert attention.k_proj.weight.to_local().shape == (4, 16)
    assert attention.o_proj.weight.to_local().shape == (16, 8)


@pytest.mark.parametrize(("build", "extra"), [(even_llama, []), slow(checkpointed_qwen, ["fuse"])])
def test_tensor_parallel_has_two_all_reduces_a_layer(build, extra):
    on_ranks(2, split_weights, build, extra)


def split_tokens(build, extra):
    rules = ["sequence_parallel", *extra]
    model = train_like_one_process(build, padded_tokens, rules, {}, sharing=2)
    for forward, backward in among_the_batchs_ranks(model):
        assert forward.count("all_to_all") == 8
        assert forward.count("all_gather") == 1  # the logits, which the model returns
        assert set(backward) == {"all_to_all"}
    with pytest.raises(regraft.Error, match=r"7 .*cannot be split among 2 ranks"):
        model(input_ids=(ids := torch.ones(2, 7, dtype=torch.int64)), labels=ids)
    padded_tokens(model, torch.Generator()).backward()


@pytest.mark.parametrize(("build", "extra"), [(even_llama, []), slow(checkpointed_qwen, ["fuse"])])
def test_sequence_parallel_exchanges_only_around_attention(build, extra):
    on_ranks(2, split_tokens, build, extra)


def on_two_by_two(name, folder):
    mesh = dist.init_device_mesh("cpu", (2, 2))
    rules = [name, "zero3", "schedule"]
    model = train_like_one_process(
        lambda: llama(inner=22, layers=1), padded_tokens, rules, mesh=mesh, sharing=2
    )
    if name == "tensor_parallel":
        assert (
            len(model.model.layers[0].mlp.up_proj.weight.to_local()) == (6, 5)[dist.get_rank() // 2]
        )
    regraft.export(model, folder)
    assert_same_weights(model, transformers.LlamaForCausalLM.from_pretrained(folder), 0)
    with torch.device("meta"):
        empty = llama(inner=22, layers=1)
    regraft.load(regraft.compile(empty, rules, mesh, SHARD_ALL), folder)
    assert_same_weights(empty, transformers.LlamaForCausalLM.from_pretrained(folder), 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tensor_parallel", "sequence_parallel"])
def test_each_combines_with_sharding_on_a_mesh(name, tmp_path):
    on_ranks(4, on_two_by_two, name, tmp_path)


def half_understood(name):
    def build():
        model = llama(width=18, inner=22, layers=1, heads=(3, 1))
        model.set_attn_implementation("eager")
        mlp = model.model.layers[0].mlp
        mlp.act_fn.forward = lambda x: x.cumsum(1).sin() @ (x.mT @ x).tanh()
        return model

    train_like_one_process(build, padded_tokens, [name], {}, steps=2, sharing=2)


@pytest.mark.parametrize("name", ["tensor_parallel", slow("sequence_parallel")])
def test_three_heads_eager_attention_and_unknown_operators_stay_right(name):
    on_ranks(2, half_understood, name)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow, self.eager = nn.Linear(4, 6), nn.Linear(6, 4), nn.Linear(4, 4)

    def forward(self, x):
        x = self.narrow(nn.functional.dropout(self.wide(x).tanh()))
        return torch.compiler.disable(self.eager)(x)


def own_modules_on_a_mesh():
    torch.manual_seed(0)
    reference, batch = Mlp(), dist.get_rank() // 2
    options = {"column_modules": "wide", "row_modules": "narrow eager"}
    mesh = dist.init_device_mesh("cpu", (2, 2))
    model = regraft.compile(copy.deepcopy(reference), ["tensor_parallel"], mesh, options)
    assert [p.placements[0].is_shard() for p in model.parameters()] == [1, 1, 1, 0, 1, 0]
    for each in range(2):
        torch.manual_seed(2 * each)
        for _ in range(2):
            (reference(torch.full((3, 4), 1.0 + each)).square().sum() / 2).backward()
    torch.manual_seed(dist.get_rank())
    with regraft.no_sync(model):
        model(torch.full((3, 4), 1.0 + batch)).square().sum().backward()
    model(torch.full((3, 4), 1.0 + batch)).square().sum().backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(whole(ours.grad), theirs.grad)
    with pytest.raises(regraft.Error, match="the ranks 2, 3 split the work on one batch"):
        model(torch.full((3, 4), float(dist.get_rank() == 3)))


def test_dropout_accumulation_and_uncompiled_code_on_a_mesh():
    on_ranks(4, own_modules_on_a_mesh)


@torch.library.custom_op("tests::unsteady", mutates_args=())
def unsteady(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@torch.library.custom_op("tests::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    """As atomics do, but far more. The mean of two neighbouring ranks is x."""
    return x * (0.75, 1.25)[dist.get_rank() % 2]


unsteady.register_fake(torch.empty_like)
jitter.register_fake(torch.empty_like)
unsteady.register_autograd(lambda context, gradient: jitter(gradient))


class Copies(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.between = nn.Linear(5, 5), between
        self.up_proj, self.down_proj = nn.Linear(5, 6), nn.Linear(6, 5)

    def forward(self, x):
        return self.down_proj(self.up_proj(self.between(self.first(x))).tanh())


def copies_stay_alike(shape, rule_sets):
    mesh, batches = dist.init_device_mesh("cpu", shape), dist.get_world_size() // 2
    for rules in rule_sets:
        torch.manual_seed(0)
        reference = Copies(torch.clone)
        model = copy.deepcopy(reference)
        model.between = unsteady
        # The biases stay whole.
        options = {"min_shard_bytes": 32} if "zero" in rules else {}
        regraft.compile(model, rules.split(), mesh, options)
        for trained, own in ((reference, range(batches)), (model, [dist.get_rank() // 2])):
            optimizer = torch.optim.SGD(trained.parameters(), 0.02)
            for count in (1, 1, 3, 3):  # only a step that is known has room for buckets
                for batch in own:
                    *early, last = torch.randn(count, 3, 5, generator=torch.manual_seed(batch))
                    with regraft.no_sync(model):
                        for x in early:
                            (trained(x).square().sum() / len(own)).backward()
                    (trained(last).square().sum() / len(own)).backward()
                optimizer.step()
                optimizer.zero_grad()
        assert_same_weights(model, reference)
        for parameter in map(whole, model.parameters()):
            first = parameter.detach().clone()
            dist.broadcast(first, 0)
            assert torch.equal(parameter, first)
        assert ("all_reduce_many" in collectives(model)) == ("schedule" in rules)


@pytest.mark.parametrize(
    ("shape", "rule_sets"),
    [
        ((2,), ["tensor_parallel schedule"]),
        ((2, 2), ["tensor_parallel zero3 schedule", "tensor_parallel zero1"]),
        slow((2, 2), ["tensor_parallel ddp schedule", "sequence_parallel zero3"]),
    ],
)
def test_copies_stay_alike_where_gradients_differ(shape, rule_sets):
    on_ranks(2 ** len(shape), copies_stay_alike, shape, rule_sets)


class Noisy(Copies):
    def __init__(self, seed):
        super().__init__(torch.clone)
        self.torch, self.python = torch.Generator().manual_seed(seed), random.Random(seed)
        self.numpy = np.random.default_rng(seed)
        for seeding in (torch.manual_seed, random.seed, np.random.seed):
            seeding(seed)

    @torch.compiler.disable
    def noise(self, given):
        numbers = [source.random() for source in (random, np.random, self.python, self.numpy)]
        draws = [torch.rand((), generator=source) for source in (None, self.torch, given)]
        return sum(numbers) + sum(draws)

    def forward(self, x, given=None, other=None):
        return super().forward(x * self.noise(given))


@dataclasses.dataclass(slots=True)
class Batch:
    scale: float


def with_other_seeds_and_inputs():
    rank, x, results = dist.get_rank(), torch.ones(3, 5), []
    for seed, prepare in (
        (0, lambda m: m),
        (rank, lambda m: regraft.compile(m, "tensor_parallel")),
    ):
        torch.manual_seed(0)
        model, given = prepare(Noisy(seed)), torch.Generator().manual_seed(seed)
        results.append([model(x, given) for _ in range(2)])
    torch.testing.assert_close(*results)
    held = types.SimpleNamespace(labels=torch.tensor(rank))
    for other in (rank, str(rank), np.full(2, rank), {"batch": Batch(rank / 2)}, held):
        with pytest.raises(regraft.Error, match="were given different inputs"):
            model(x, other=other)
    model(x, other=types.SimpleNamespace(labels=torch.tensor(0), rank=rank))


def test_ranks_with_one_batch_share_every_generator_and_compare_every_input():
    on_ranks(2, with_other_seeds_and_inputs)
