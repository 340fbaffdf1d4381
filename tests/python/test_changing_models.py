"""A model that writes its weights and buffers in forward, or that is changed after `compile`."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrize, prune

import regraft
from models import VOCABULARY, WIDTH, Pair, llama, next_token, squared
from ranks import assert_same, compiled, in_turn, like_one_process, on_ranks, seeded, steps

RULES = [["zero3", "schedule"], ["ddp"]]


def clamp_through_data(m, x):
    m.a.weight.data.clamp_(-0.2, 0.2)
    return m.b(m.a(x))


def clamp_after_a_break(m, x):
    weight, row = m.a.weight, m.b.weight[1]
    torch._dynamo.graph_break()
    with torch.no_grad():
        weight.clamp_(-0.2, 0.2)
        row.zero_()
    return m.b(x @ weight)


def assign_data(m, x):
    m.a.weight.data = m.a.weight.data.clamp(-0.2, 0.2)
    return m.b(m.a(x))


def freeze_for_one_call(m, x):
    m.a.requires_grad_(False)
    x = m.a(x)
    m.a.weight.requires_grad = m.a.bias.requires_grad = True
    return m.b(m.a(x))


class Masked(nn.Linear):
    def forward(self, x):
        self.weight.data *= torch.ones(WIDTH, WIDTH).tril()
        self.bias.data = self.bias.data.round(decimals=1)
        return super().forward(x)


def writes_in_forward(rules):
    def twice(model, generator):
        return squared(model, generator) + squared(model, generator)

    for function in (clamp_through_data, assign_data, freeze_for_one_call):
        model = like_one_process(lambda f=function: Pair(f), lambda m, r: steps(m, r, twice), rules)
        assert regraft.report(model).uncompiled
    like_one_process(lambda: Pair(clamp_after_a_break), lambda m, r: steps(m, r, squared), rules)
    masked = Pair(lambda m, x: m.b(m.c(x)), c=Masked(WIDTH, WIDTH))
    like_one_process(lambda: masked, lambda m, r: steps(m, r, twice), rules)

    def look_up(model, generator):
        return model(torch.randint(9, (3,), generator=generator)).square().mean()

    def build():
        return nn.Sequential(nn.Embedding(9, WIDTH, max_norm=1.0), nn.Linear(WIDTH, 2))

    like_one_process(build, lambda m, r: steps(m, r, look_up), rules)


def write_what_the_batch_gives():
    def forward(m, x):
        m.a.bias.data.copy_(x.mean(0))
        return m.a(x)

    with pytest.raises(regraft.Error, match=r"different values to a\.bias"):
        squared(compiled(Pair(forward)), seeded(dist.get_rank(), 0))
    hidden = Pair(torch.compiler.disable(clamp_through_data))
    with pytest.raises(regraft.Error, match=r"writes a\.weight.*param_dtype"):
        squared(compiled(hidden, param_dtype="bf16"), None)


@pytest.mark.parametrize("rules", RULES)
def test_writes_in_forward(rules):
    on_ranks(2, writes_in_forward, rules)


def test_writes_in_forward_in_one_process():
    writes_in_forward(["zero3"])


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def change_the_structure():
    def new_layer(model):
        model.b = nn.Linear(WIDTH, 3)

    def grow(model):
        model.b.weight.data = torch.cat([model.b.weight.data, torch.ones(2, WIDTH)])
        model.b.bias = None

    def tie(model):
        model.b.weight = model.a.weight

    def remove_pruning(model):
        prune.remove(model.a, "weight")

    changes = [
        lambda m: parametrize.register_parametrization(m.b, "bias", Doubled()),
        *(
            new_layer,
            grow,
            tie,
            lambda m: prune.l1_unstructured(m.a, "weight", 0.3),
            remove_pruning,
        ),
    ]

    def loop(model, ranks):
        for change in changes:
            torch.manual_seed(1)
            change(model)
            steps(model, ranks, squared, count=1)
        model.double()
        steps(model, ranks, lambda m, g: m(torch.randn(2, WIDTH, generator=g).double()).sum())

    model = like_one_process(Pair, loop)
    assert "f64" in regraft.report(model).graphs[-1]
    assert all(parameter.placements[0].is_shard() for parameter in model.parameters())


def average_the_model():
    def loop(model, ranks):
        steps(model, ranks, squared, count=1)
        average = torch.optim.swa_utils.AveragedModel(model)
        for _ in range(2):
            steps(model, ranks, squared, count=1)
            average.update_parameters(model)
        steps(twin := copy.deepcopy(model), ranks, squared, count=1)
        assert regraft.is_compiled(twin) == regraft.is_compiled(model)
        return average(torch.ones(WIDTH)), list(twin.parameters())

    like_one_process(Pair, loop)


def share_buffers():
    def forward(m, x):
        m.centre.lerp_(x.mean(0), 0.5)
        m.own.copy_(x[0])
        return m.b(m.norm(m.a(x)))

    rank = dist.get_rank()
    for rules in RULES:
        torch.manual_seed(0)
        model = Pair(forward, norm=nn.BatchNorm1d(WIDTH))
        model.register_buffer("centre", torch.zeros(WIDTH))
        model.register_buffer("own", torch.zeros(WIDTH), persistent=False)
        apart = [copy.deepcopy(model) for _ in range(dist.get_world_size())]
        for each, plain in enumerate(apart):
            squared(plain, seeded(each, 0))
        squared(compiled(model, rules), seeded(rank, 0)).backward()
        mean = torch.stack([plain.norm.running_mean for plain in apart]).mean(0)
        actual = model.norm.running_mean, model.centre, model.own, model.norm.num_batches_tracked
        assert_same(actual, (mean, apart[0].centre, apart[rank].own, torch.tensor(1)))


def test_changes_of_the_model_and_of_its_buffers():
    checks = write_what_the_batch_gives, change_the_structure, average_the_model, share_buffers
    on_ranks(2, in_turn, *checks)


def add_tokens_and_adapters():
    def add_tokens(model, ranks):
        torch.manual_seed(1)
        model.resize_token_embeddings(VOCABULARY + 4, mean_resizing=False)
        model.get_input_embeddings().weight.data[-4:] = model.lm_head.weight.data[:-4].mean(0)
        steps(model, ranks, next_token, count=1)

    def loop(model, ranks):
        torch.manual_seed(2)
        config = peft.LoraConfig(
            "CAUSAL_LM", r=2, target_modules=["q_proj"], init_lora_weights=False
        )
        with torch.compiler.set_stance(
            "force_eager"
        ):  # peft calls `forward`, which is no different
            steps(tuned := peft.get_peft_model(model, config), ranks, next_token, count=2)
        tuned.merge_and_unload(safe_merge=True)

    like_one_process(lambda: llama(layers=1), loop, ["ddp"])
    like_one_process(lambda: llama(layers=1), add_tokens)
    late = peft.get_peft_model(compiled(llama()), peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(regraft.Error, match=r"call get_peft_model, .* before"):
        next_token(late, None)


def test_new_tokens_and_adapters_after_compile():
    on_ranks(2, add_tokens_and_adapters)
