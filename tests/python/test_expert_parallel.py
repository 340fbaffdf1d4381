"""Experts on ranks of their own, and the rows that travel to them."""

import copy
import functools
import math
import os
import re
import signal

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import regraft
from conftest import slow
from models import Pair, padded_tokens
from ranks import (
    SHARD_ALL,
    assert_same,
    assert_same_weights,
    in_turn,
    like_one_process,
    on_ranks,
    seeded,
    start_ranks,
    steps,
    whole,
)
from test_meshes import mesh_of

EXPERTS, WIDTH = 6, 4
USUAL = ["expert_parallel", "zero3", "schedule"]


@torch.library.custom_op("testing::trap", mutates_args=())
def trap(x: torch.Tensor, fault: torch.Tensor, place: int) -> torch.Tensor:
    """In backward its place is the negative. A hundred more end the process."""
    if fault == place + 100:
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == place:
        raise ZeroDivisionError("on purpose")
    return x.clone()


def save_trap(ctx, inputs, output):
    ctx.save_for_backward(inputs[1])
    ctx.place = inputs[2]


trap.register_fake(lambda x, fault, place: torch.empty_like(x))
trap.register_autograd(
    lambda ctx, gradient: (trap(gradient, *ctx.saved_tensors, -ctx.place), None, None),
    setup_context=save_trap,
)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(EXPERTS, 6, WIDTH) / 2)
        self.bias = nn.Parameter(torch.randn(EXPERTS, 6))
        self.down = nn.Parameter(torch.randn(EXPERTS, 3, WIDTH) / 2)

    def forward(self, x, choices, between):
        """A row whose choice is EXPERTS goes to none."""
        ids, places = choices.sort()
        ends = (ids[:, None] <= torch.arange(EXPERTS)).sum(0, dtype=torch.int32)
        wide = torch.ops.regraft.grouped_mm(x[places], self.up.mT, ends)
        gate, up = (wide + self.bias[ids.clamp(max=EXPERTS - 1)]).chunk(2, -1)
        rows = torch.ops.regraft.grouped_mm(between(gate.sigmoid() * up), self.down, ends)
        return rows[places.argsort()]


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.shared = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.experts = Experts()

    def forward(self, x, choices, fault=None):
        def at(place, y):
            return y if fault is None else trap(y, fault, place)

        x = at(1, self.first(x))
        routed = at(3, self.experts(x, choices, functools.partial(at, 2)))
        return routed.square().sum() / 9, self.shared(x).square().sum() / 9


def rows_for(choices, rank=0):
    return torch.randn(len(choices), WIDTH, generator=seeded(rank, 0)), torch.tensor(choices).long()


def along_ep():
    return mesh_of(ep=dist.get_world_size())


def gradients(model):
    found = {name: whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return found


def exchanges(model):
    """Of the last graph, in forward and in backward."""
    halves = regraft.report(model).graphs[-1].split("backward:")
    return [len(re.findall(r"comm\.all_to_all\(.*route=", half)) for half in halves]


# For each rank, the expert of each of its rows.
ROUTES = {
    "mixed": [[5, 0, 3, 3, 1], [2, 4, 0], [1, 1, 5, 2, 0, 4, 3]],
    "all to one expert": [[4, 4], [4, 4, 4], [4, 4, 4, 4]],
    "none leaves its rank": [[0, 1, 0], [3, 2], [5, 5, 4]],
    "some to no expert": [[6, 2, 6, 5], [6, 6], [0, 6, 3]],
    "all to no expert": [[6, 6], [6, 6, 6], [6, 6]],
    "a rank has no rows": [[0, 5, 3], [], [2, 2]],
    "a rank has one row": [[4], [1, 5], [0, 3]],
}


def any_route():
    def loop(model, ranks):
        found = {}
        for name, choices in ROUTES.items():
            for rank in ranks:
                (sum(model(*rows_for(choices[rank], rank))) / len(ranks)).backward()
            found[name] = gradients(model)
        return found

    model = like_one_process(Mixture, loop, ["expert_parallel", "schedule"], mesh=along_ep())
    assert model.experts.up.to_local().shape == (2, 6, WIDTH)
    assert not regraft.report(model).uncompiled
    assert exchanges(model) == [3, 2]  # the third carries the biases' indices


def losses_of_other_outputs():
    def loop(model, ranks):
        for rank in ranks:
            (model(*rows_for(ROUTES["mixed"][rank], rank))[min(rank, 1)] / len(ranks)).backward()
        found = [gradients(model)]
        for rank in ranks:
            (model(*rows_for(ROUTES["mixed"][rank], rank))[1] / len(ranks)).backward()
        return [*found, gradients(model)]

    like_one_process(Mixture, loop, USUAL, mesh=along_ep())


def evaluate():
    def loop(model, _):
        with torch.no_grad():
            return model.eval()(*rows_for(ROUTES["mixed"][dist.get_rank()]))

    assert exchanges(like_one_process(Mixture, loop, USUAL, mesh=along_ep())) == [3]


def raise_and_go_on():
    """Before the route is known, between the two products, and after them."""

    def step(fault):
        model.zero_grad()
        sum(model(*rows_for(ROUTES["mixed"][dist.get_rank()]), torch.tensor(fault))).backward()
        return gradients(model)

    model = regraft.compile(Mixture(), USUAL, along_ep(), SHARD_ALL)
    expected = step(0)
    for fault in (1, 2, 3, -3, -2, -1):
        if dist.get_rank() == 1:
            with pytest.raises(ZeroDivisionError):
                step(fault)
        else:
            with pytest.raises(regraft.Error, match="rank 1 comes to an exception"):
                step(0)
        assert_same(step(0), expected)


class Optional(Mixture):
    def __init__(self):
        super().__init__()
        self.other = Mixture()

    def forward(self, x, choices, way):
        if way == "without experts":
            return self.first(x).sum()
        experts = self.other.experts if way == "other experts" else self.experts
        return experts(x, choices, torch.cos if way == "other function" else torch.sin).sum()


class GivenEnds(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ParameterList([torch.ones(3, WIDTH, WIDTH)])

    def forward(self, ends):
        return torch.ops.regraft.grouped_mm(torch.ones(4, WIDTH), self.experts[0], ends).sum()


def refuse_what_cannot_be_served():
    odd = dist.get_rank() == 1
    model = regraft.compile(Optional(), ["expert_parallel"], along_ep())
    for way in ("without experts", "other experts", "other function"):
        for stance in ["default"] + ["force_eager"] * (way == "other experts"):
            with torch.compiler.set_stance(stance), pytest.raises(regraft.Error, match="1 comes"):
                model(*rows_for([0, 5]), way if odd else "usual")
    losses = [model(*rows_for(choices), "usual") for choices in ([0, 5], [2, 2, 3])]
    with pytest.raises(regraft.Error, match="backward of different calls"):
        losses[odd].backward()
    sum(model(*rows_for(choices), "usual") for choices in ([0, 5], [2, 2, 3])).backward()

    model = regraft.compile(GivenEnds(), USUAL, along_ep())
    for ends in ([3, 1, 4], [1, 2, 5]):
        with pytest.raises((RuntimeError, regraft.Error), match="must rise from 0 to at most 4"):
            model(torch.tensor(ends if odd else [1, 2, 4]))
    assert model(torch.tensor([1, 2, 4])) == 4 * WIDTH * WIDTH

    for model, mesh, message in [
        (Pair(), along_ep(), "finds no experts"),
        (Mixture(), mesh_of(dp_shard=3), "needs a mesh with the axis ep"),
        (mixture("qwen3_moe"), along_ep(), "the 4 experts of .* among the 3 ranks"),
    ]:
        with pytest.raises(regraft.Error, match=message):
            regraft.compile(model, USUAL, mesh)


def on_streams():
    os.environ["REGRAFT_STREAM_THREADS"] = "1"
    in_turn(any_route, raise_and_go_on)


@pytest.mark.slow
def test_exchanges_are_safe_on_streams():
    on_ranks(3, on_streams)


def test_rows_reach_their_experts_whatever_the_route():
    on_ranks(3, in_turn, any_route, losses_of_other_outputs, evaluate)


def test_a_fault_reaches_every_rank():
    on_ranks(3, in_turn, raise_and_go_on, refuse_what_cannot_be_served)


def die(folder, fault):
    model = regraft.compile(Mixture(), ["expert_parallel"], along_ep())
    given = rows_for(ROUTES["mixed"][dist.get_rank()])
    sum(model(*given, torch.tensor(0))).backward()
    with pytest.raises(regraft.Error, match="another rank has died"):
        sum(model(*given, torch.tensor(fault * (dist.get_rank() == 1)))).backward()
    (folder / f"failed{dist.get_rank()}").touch()
    os._exit(0)


@pytest.mark.parametrize("place", [2, slow(1), slow(-2)])
def test_a_killed_rank_makes_the_others_fail(tmp_path, place):
    for process in start_ranks(3, tmp_path, die, tmp_path, place + 100).processes:
        process.join(100)
    assert sorted(file.name for file in tmp_path.glob("failed*")) == ["failed0", "failed2"]


SIZES = {
    "vocab_size": 101,
    "hidden_size": 16,
    r"(\w+_)?intermediate_size(_mlp)?|\w+_lora_rank|(qk_\w+_|v_)?head_dim": 8,
    "(num|num_local|n_routed)_experts": 4,
    "num_(attention|key_value)_heads|num_experts_per_tok": 2,
    "num_hidden_layers|(n|topk)_group|[be]os_token_id": 1,
    "first_k_dense_replace|pad_token_id": 0,
}


def mixture(kind, dtype=torch.float32, **settings):
    fields = transformers.AutoConfig.for_model(kind).to_dict()
    sizes = {f: size for f in fields for names, size in SIZES.items() if re.fullmatch(names, f)}
    config = transformers.AutoConfig.for_model(kind, **sizes | settings | {"use_cache": False})
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def train(kind, axes, rules, count, options=None, executor="native", **settings):
    """`count` is that of the exchanges in forward and in backward."""
    mesh, batch = mesh_of(**axes), 0
    data = {axis: size for axis, size in axes.items() if axis not in ("sp", "tp")}
    for axis, size in data.items():
        batch = batch * size + mesh.get_local_rank(axis)
    torch.manual_seed(0)
    reference = copy.deepcopy(model := mixture(kind, **settings))
    steps(reference, range(math.prod(data.values())), padded_tokens)
    options = (options or {}) | (SHARD_ALL if any("zero" in name for name in rules) else {})
    regraft.compile(model, rules, mesh, options, executor)
    steps(model, [batch], padded_tokens)
    assert_same_weights(model, reference, 2e-5 if model.dtype == torch.float32 else 2e-2)
    assert not regraft.report(model).uncompiled
    assert exchanges(model) == count
    assert 'reduce="mean", group="ep"' not in regraft.report(model).graphs[-1]


TWO, LEAST = {"ep": 2}, {"memory_budget": "min"}
CASES = {
    "auxiliary loss": ("qwen3_moe", TWO, USUAL, [2, 2], {"output_router_logits": True}),
    "bf16": ("mixtral", TWO, ["expert_parallel"], [2, 2], {"dtype": torch.bfloat16}),
    "shared experts": ("deepseek_v3", {"dp_shard": 2, "ep": 2}, [*USUAL, "fuse"], [2, 2], {}),
    "biases": ("gpt_oss", TWO, ["zero2", "expert_parallel", "schedule"], [3, 2], {}),
    "loop": ("granitemoe", TWO, USUAL, [4, 4], {}),
    "batches": ("llama4_text", TWO, USUAL, [4, 4], {}),
    "recomputed": ("olmoe", TWO, [*USUAL, "recompute"], [2, 2], {"options": LEAST}),
    "inductor": ("qwen3_moe", TWO, USUAL, [2, 2], {"executor": "inductor"}),
    "tensors": ("qwen2_moe", {"tp": 2, "ep": 2}, [*USUAL, "tensor_parallel"], [2, 2], {}),
    "sequences": ("qwen3_moe", {"ep": 2, "sp": 2}, ["sequence_parallel", *USUAL], [2, 2], {}),
    "replicas": ("qwen3_moe", {"ep": 2, "dp_replicate": 2}, USUAL, [2, 2], {}),
}


@pytest.mark.parametrize("name", [n if n == "auxiliary loss" else slow(n) for n in CASES])
def test_transformers_mixtures_train_as_in_one_process(name):
    kind, axes, rules, count, settings = CASES[name]
    work = functools.partial(train, kind, axes, rules, count, **settings)
    on_ranks(math.prod(axes.values()), work)


def generate(budget):
    def loop(model, _):
        rank = dist.get_rank()
        prompt = torch.tensor([[3, 4, 5, 6][: 2 + rank]])
        return model.eval().generate(input_ids=prompt, max_new_tokens=1 + 2 * rank)

    build = functools.partial(mixture, "qwen3_moe")
    like_one_process(build, loop, USUAL, {"memory_budget": budget}, mesh=along_ep())


@pytest.mark.parametrize("budget", ["auto", "min"])
def test_ranks_generate_texts_of_other_lengths(budget):
    on_ranks(2, generate, budget)
