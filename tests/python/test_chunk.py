"""The set `chunk`, and the logits that it defers."""

import copy
import gc
import io
import re
import weakref

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils import checkpoint

import regraft
from conftest import slow
from models import VOCABULARY, gpt2, llama, next_token, padded_tokens
from ranks import assert_same, in_turn, like_one_process, on_ranks, steps
from regraft._compat.hollow import hollow_like

SETS, SMALL = ["zero3", "schedule", "fuse", "chunk"], {"chunk_rows": 3}
WIDTH, CLASSES = 8, 37


def holds_logits(model, columns=CLASSES):
    """Whether the step has a tensor with all rows and a column for each class."""
    step = regraft.report(model).graphs[0].rpartition("\ngraph ")[2]
    return re.search(rf"f\d+\[[^]]*s1[^]]*, {columns}\]", step) is not None


class Head(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.table, self.head = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.head.weight, self.scale = self.table.weight, nn.Parameter(torch.tensor(0.7))
        self.loss = loss

    def forward(self, ids):
        logits = self.head(self.table(ids).tanh())
        return self.loss(self, logits, ids)


def mean(logits, ids, **settings):
    return functional.cross_entropy(logits.reshape(-1, CLASSES), ids.flatten(), **settings)


def plain(_, logits, ids):
    return mean(logits, ids), logits


def capped(model, logits, ids):
    logits = (logits * model.scale / 3).tanh() * 3
    return mean(logits[:, :-1, :].contiguous(), ids[:, 1:], label_smoothing=0.2), logits


def chosen(_, logits, ids):
    logs = logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None]).squeeze(-1).sum(1)
    return -functional.logsigmoid(logs[0] - logs[1]), None


def by_logsumexp(_, logits, ids):
    picked = logits.gather(-1, ids[..., None]).squeeze(-1) - logits.logsumexp(-1)
    return picked.exp().mean(), None


LOSSES = {
    "capped, shifted and smoothed": capped,
    "a sum": lambda _, x, ids: (mean(x, ids, reduction="sum", ignore_index=3) / 7, x),
    "classes second": lambda _, x, ids: (functional.cross_entropy(x.transpose(1, 2), ids), x),
    "in two steps": lambda _, x, ids: (
        functional.nll_loss(x.log_softmax(-1).view(-1, CLASSES), ids.flatten()),
        x,
    ),
    "chosen tokens": chosen,
    "chosen tokens by logsumexp": by_logsumexp,
}


def of_a_batch(model, generator):
    length = int(torch.randint(3, 8, (), generator=generator))
    return model(torch.randint(CLASSES, (2, length), generator=generator))[0]


@pytest.mark.parametrize("name", LOSSES)
def test_a_head_trains_as_the_plain_one_with_no_logits(name):
    model = like_one_process(
        lambda: Head(LOSSES[name]), lambda m, ranks: steps(m, ranks, of_a_batch), SETS, SMALL
    )
    assert len(regraft.report(model).compiles) == 1 and not holds_logits(model)


def lora():
    adapted = ["up_proj", "down_proj", "lm_head"]
    config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=adapted)
    return peft.get_peft_model(llama(inner=40), config)


def under_autocast(model, generator):
    with torch.autocast("cpu"):
        return next_token(model, generator)


JOBS = {
    "the least memory": (lambda: llama(inner=40), next_token, [], "min"),
    "lora": (lora, next_token, [], "min"),
    "autocast": (gpt2, under_autocast, [], "auto"),
    "mixed_precision": (llama, next_token, ["mixed_precision"], "auto"),
    "recompute": (llama, next_token, ["recompute", "offload_activations"], "min"),
    "tp": (lambda: llama(inner=64), padded_tokens, ["tensor_parallel"], "min"),
    "sp": (lambda: llama(inner=40), padded_tokens, ["sequence_parallel"], "min"),
    "inductor": (lambda: llama(layers=1), next_token, [], "auto"),
}


def train(name):
    build, loss, more, budget = JOBS[name]
    others = {"executor": name} if name == "inductor" else {}
    if name in ("tp", "sp"):
        others = {"sharing": 2, "mesh": dist.init_device_mesh("cpu", (2,), mesh_dim_names=(name,))}
    model = like_one_process(
        build,
        lambda model, ranks: steps(model, ranks, loss, count=2),
        [*SETS, *more],
        SMALL | {"memory_budget": budget},
        2e-2 if name in ("autocast", "mixed_precision") else 2e-5,
        **others,
    )
    fired = regraft.report(model).fired
    assert fired["differentiate_at_once"] == 1 and not holds_logits(model, VOCABULARY)
    assert ("split_mlp" in fired) == (budget == "min" and name != "recompute")
    assert not holds_logits(model, 40)


@pytest.mark.parametrize("name", [n if i < 3 else slow(n) for i, n in enumerate(JOBS)])
def test_a_language_model_trains_like_one_process(name):
    on_ranks(2, train, name)


def reading(model, ranks):
    """Only one rank reads in time for its gradient."""
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.5), []
    for step in range(2):
        made = {rank: model(torch.tensor([[1, 2, 3, rank + step]] * 2)) for rank in ranks}
        for rank, (loss, logits) in made.items():
            (loss + logits.mul_(2).square().mean() if rank == step else loss).div(
                len(ranks)
            ).backward()
        optimizer.step()
        optimizer.zero_grad()
        seen.append(made[dist.get_rank()][1].detach())
    return seen


def unsaved(_, logits, ids):
    return mean(logits * 1.5, ids), logits


def read_late(sharding):
    like_one_process(lambda: Head(unsaved), reading, [sharding, "chunk"], SMALL)


def test_logits_are_those_of_their_call_and_have_their_gradient():
    on_ranks(2, read_late, "zero3")
    on_ranks(2, read_late, "ddp")


@pytest.fixture(scope="module")
def pair():
    torch.manual_seed(0)
    model = copy.deepcopy(reference := Head(plain))
    return regraft.compile(model, ["chunk"], options=SMALL), reference


def saved(logits):
    torch.save(logits, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def gradient_of(loss, logits):
    logits.retain_grad()
    loss.backward()
    return logits.grad


def twice(loss, logits):
    loss.backward(retain_graph=True)
    (loss + logits.sum()).backward()


def in_a_checkpoint(loss, logits, **settings):
    def square(x):
        return (x[0] @ x[1].T).sin().sum()

    (loss + checkpoint.checkpoint(square, logits, use_reentrant=False, **settings)).backward()


def products_are_kept():
    return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.mm.default])


READS = {
    "a checkpoint": in_a_checkpoint,
    "a selective one": lambda y, x: in_a_checkpoint(y, x, context_fn=products_are_kept),
    "numpy": lambda _, x: torch.from_numpy(x.detach().numpy()),
    "in a list": lambda _, x: torch.cat([x, x]),
    "a list": lambda _, x: torch.tensor(x.tolist()),
    "saved": lambda _, x: saved(x),
    "inference mode": lambda _, x: torch.inference_mode()(torch.argmax)(x, -1),
    "autocast": lambda _, x: torch.autocast("cpu")(torch.neg)(x),
    "compiled": lambda _, x: torch.compile(lambda y: y.sin() + y.size(1), backend="aot_eager")(x),
    "its gradient": gradient_of,
    "as a root": lambda _, x: x.backward(torch.ones(x.shape)),
    "a second backward": twice,
    "a penalty": lambda y, x: (
        torch.autograd.grad(y, x, create_graph=True)[0].square().sum().backward()
    ),
}


@pytest.mark.parametrize("name", READS)
def test_a_first_read(pair, name):
    found = []
    for model in pair:
        model.zero_grad()
        loss, logits = model(torch.tensor([[1, 2, 3, 4], [5, 6, 7, 8]]))
        assert logits.shape == (2, 4, CLASSES)
        assert (type(logits) is torch.Tensor) == (model is pair[1])
        found.append((READS[name](loss, logits), [p.grad for p in model.parameters()]))
        assert type(logits) is torch.Tensor
    assert_same(*found)


def test_a_second_backward_needs_the_graph_retained(pair):
    for model in pair:
        loss, logits = model(torch.tensor([[1, 2], [3, 4]]))
        loss.backward()
        with pytest.raises(RuntimeError, match="retain_graph=True"):
            logits.sum().backward()


def test_the_report_measures_a_part():
    model = regraft.compile(Head(plain), ["chunk"], options={"chunk_rows": 500})
    for _ in range(3):
        model(torch.ones(2, 500, dtype=torch.int64))[0].backward()
    told = regraft.report(model)
    assert told.measured.peak_bytes == pytest.approx(told.planned.peak_bytes, rel=0.15)


def test_what_unread_logits_hold_goes_with_them(pair):
    gc.disable()
    try:
        loss, logits = pair[0](torch.tensor([[1, 2], [3, 4]]))
        held = weakref.ref(vars(logits)["_regraft_recipe"][1][0].untyped_storage())
        del logits
        assert held() is None and loss.requires_grad
    finally:
        gc.enable()


def test_going_around_the_first_read_raises():
    hollow = hollow_like(torch.empty(2, 3, device="meta"), torch.device("cpu"), "read it first")
    with pytest.raises(RuntimeError, match="read it first"):
        hollow + 1


def test_a_batch_with_no_target_gives_no_gradient():
    def loop(model, _):
        loss, _ = model(torch.full((2, 3), 3))
        loss.backward()
        return loss.isnan(), model.table.weight.grad

    ignoring = Head(lambda _, x, ids: (mean(x, ids, ignore_index=3), x))
    like_one_process(lambda: ignoring, loop, ["chunk"], SMALL)


def by_default():
    for classes, is_chunked in ((VOCABULARY, False), (20000, True)):
        (model := llama(layers=1)).resize_token_embeddings(classes, mean_resizing=False)
        next_token(regraft.compile(model), torch.Generator()).backward()
        told = regraft.report(model)
        assert {"zero3", "schedule", "fuse"} <= set(told.sets)
        assert holds_logits(model, classes) != is_chunked


def by_the_mesh():
    mesh = dist.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    model = regraft.compile(llama(inner=28, layers=1), mesh=mesh)
    assert "choose_splits" in regraft.report(model).fired


def test_with_no_rules_named_it_takes_those_that_help():
    on_ranks(2, in_turn, by_default, by_the_mesh)
