"""Steps in 16 bits: autocast, `param_dtype`, and weights that are stored so."""

import copy
import json
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn

import regraft
from conftest import slow
from models import WIDTH, Pair, gpt2, llama, next_token, squared
from ranks import SHARD_ALL, on_ranks, whole
from test_scheduling import SCHEDULED

LEAST = SHARD_ALL | {"memory_budget": "min"}


def mean_gradients(model, loss):
    """Each rank's gradient is rounded as one process rounds it, and they are averaged in f32."""
    parameters, ranks = list(model.parameters()), range(dist.get_world_size())
    each = [
        torch.autograd.grad(loss(model, torch.Generator().manual_seed(r)), parameters)
        for r in ranks
    ]
    return [torch.stack(own).float().mean(0) for own in zip(*each, strict=True)]


def assert_gradients(model, loss, expected, tolerance):
    loss(model, torch.Generator().manual_seed(dist.get_rank())).backward()
    for parameter, wanted in zip(model.parameters(), expected, strict=True):
        assert parameter.grad.dtype == parameter.dtype
        assert (whole(parameter.grad) - wanted).norm() <= tolerance * wanted.norm()


def gathers(model):
    """The dtype that each parameter travels in, each time."""
    (graph,) = regraft.report(model).graphs
    lines = re.findall(r"= comm\.all_gather\w*\((.*?)world.*? : (\w+)", graph)
    return [(name, dtype) for names, dtype in lines for name in re.findall(r"%(\w+)", names)]


def autocast_loss(model, generator):
    with torch.autocast("cpu"):
        return next_token(model, generator)


def under_autocast(build, rules):
    torch.manual_seed(0)
    reference = build()
    model = regraft.compile(copy.deepcopy(reference), rules, options=LEAST)
    assert_gradients(model, autocast_loss, mean_gradients(reference, autocast_loss), 0.02)
    products = [dtype for name, dtype in gathers(model) if re.search("(proj|c_fc)_weight", name)]
    assert set(products) == {"bf16"}
    assert len(products) == (1 if "zero2" in rules else 2) * (14 if build is llama else 3)
    assert {dtype for name, dtype in gathers(model) if re.search("norm|ln_", name)} == {"f32"}


@pytest.mark.parametrize(
    ("build", "rules"), [(llama, SCHEDULED), slow(gpt2, ["zero2", "prefetch"])]
)
def test_under_autocast_what_is_only_read_narrow_travels_narrow(build, rules):
    on_ranks(2, under_autocast, build, rules)


def exactly_autocast():
    def loss(model, generator):
        with torch.autocast("cpu"):
            return squared(model, generator)

    torch.manual_seed(0)
    reference = Pair(lambda m, x: m.b(m.a(x).tanh()) @ m.a.weight.T)
    model = regraft.compile(copy.deepcopy(reference), SCHEDULED, options=LEAST)
    assert_gradients(model, loss, mean_gradients(reference, loss), 1e-6)
    assert {dtype for _, dtype in gathers(model)} == {"bf16"}


def test_sending_narrow_changes_no_number():
    on_ranks(3, exactly_autocast)


def with_param_dtype():
    def narrow_input(model, generator):
        return model(torch.randn(4, WIDTH, generator=generator).bfloat16()).square().mean()

    forwards = [
        lambda m, x: m.b(m.norm(m.a(x))).to(next(m.parameters()).dtype),
        lambda m, x: torch.compiler.disable(m.b)(m.norm(m.a(x))),
    ]
    for forward in forwards:
        torch.manual_seed(0)
        reference = Pair(forward, norm=nn.LayerNorm(WIDTH))
        options = LEAST | {"param_dtype": "bf16", "min_shard_bytes": 32}
        model = regraft.compile(copy.deepcopy(reference), SCHEDULED, options=options)
        assert_gradients(model, squared, mean_gradients(reference.bfloat16(), narrow_input), 1e-6)
        assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
        assert {dtype for _, dtype in gathers(model)} == {"bf16"}


def test_param_dtype_computes_as_the_narrow_model_and_keeps_wide_weights():
    on_ranks(2, with_param_dtype)


@pytest.mark.parametrize("wrap", [lambda function: function, torch.compiler.disable])
def test_a_write_to_a_cast_parameter_is_an_error(wrap):
    class Writes(nn.Linear):
        @wrap
        def forward(self, x):
            with torch.no_grad():
                self.bias.add_(1)
            return x

    model = regraft.compile(nn.Sequential(Writes(2, 2)), [], options={"param_dtype": "bf16"})
    with pytest.raises(regraft.Error, match=r"writes 0\.bias.*would lose its precision"):
        model(torch.ones(2))


def test_under_param_dtype_a_batch_norm_keeps_its_statistics_wide():
    reference, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(8, 4)
    model = regraft.compile(copy.deepcopy(reference), [], options={"param_dtype": torch.bfloat16})
    reference[0].bfloat16()
    torch.testing.assert_close(model(x), reference(x.bfloat16()))
    torch.testing.assert_close(model[1].running_var, reference[1].running_var)


def stored_narrow():
    torch.manual_seed(0)
    reference = llama().bfloat16()
    model = regraft.compile(copy.deepcopy(reference), [*SCHEDULED, "fuse"], options=LEAST)
    assert_gradients(model, next_token, mean_gradients(reference, next_token), 0.05)


@pytest.mark.slow
def test_a_model_whose_weights_are_bf16():
    on_ranks(2, stored_narrow)


def large_halves():
    for rules, options in ((["zero3"], SHARD_ALL), (SCHEDULED, LEAST), (["ddp"], {})):
        model = regraft.compile(nn.Linear(2, 2).half(), rules, options=options)
        model(torch.ones(2).half()).backward(torch.full((2,), 6e4).half())
        assert all(whole(parameter.grad).eq(6e4).all() for parameter in model.parameters())


def test_a_mean_in_f16_does_not_overflow():
    on_ranks(2, large_halves)


@pytest.mark.slow
def test_under_autocast_the_peak_of_an_8b_llama_falls_with_the_ranks(command, tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = {"model_type": "llama", "vocab_size": 128256, **sizes, **heads}
    (tmp_path / "config.json").write_text(json.dumps(config))

    def peaks(*flags):
        graph = command("capture", "config.json", "--length=512", *flags).stdout
        words = ["plan", "-", "-rzero3", "-rschedule", "-Dmemory_budget=min", "--json=-"]
        plans = (command(*words, f"-Dworld={world}", input=graph).stdout for world in (8, 64))
        return [json.loads(plan)["peak_bytes"] for plan in plans]

    wide, narrow = peaks(), peaks("--autocast=bf16")
    print(wide, narrow)
    assert narrow[1] < wide[1]
    assert narrow[1] / narrow[0] < 1.05 * wide[1] / wide[0]
