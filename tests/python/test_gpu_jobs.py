"""Jobs on two NCCL ranks, which share the GPU if there is only one. With none, `--slow` rehearses
them on Gloo."""

import copy

import pytest
import torch
import torch.distributed as dist

import models
import regraft
from models import DEVICE, next_token, padded_tokens
from ranks import SHARD_ALL, assert_same_weights, on_ranks, train_like_one_process, whole
from regraft._runtime import is_offloaded
from test_ecosystem import fine_tune
from test_faults import deviate_in_a_steady_job, raise_and_go_on
from test_saving import LEAST, OFFLOADS
from test_scheduling import SCHEDULED

GPU = DEVICE == "cuda"
BACKEND = "nccl" if GPU else "gloo"
pytestmark = [] if GPU else pytest.mark.slow


def llama():
    """Its heads are as wide as the fused attention kernels need."""
    return models.llama(width=64, inner=72).to(DEVICE)


def train(rules, options, transport):
    model = train_like_one_process(llama, next_token, rules, options, 5, transport=transport)
    assert regraft.report(model).uncompiled == []
    assert {parameter.to_local().device.type for parameter in model.parameters()} == {DEVICE}


@pytest.mark.parametrize("transport", ["torch", "nccl"][: 1 + GPU])
@pytest.mark.parametrize("rules", ["ddp", "zero1 schedule", "zero3", "zero3 schedule fuse"])
def test_each_sharding_on_each_transport(rules, transport):
    options = {} if rules == "ddp" else {"min_shard_bytes": "1KiB"}
    on_ranks(2, train, rules.split(), options, transport, backend=BACKEND)


def train_replicas(transport):
    mesh = dist.init_device_mesh(DEVICE, (2, 2))
    train_like_one_process(llama, next_token, SCHEDULED, mesh=mesh, transport=transport)


@pytest.mark.parametrize("transport", ["torch", "nccl"][: 1 + GPU])
def test_two_replicas_of_two_shards(transport):
    on_ranks(4, train_replicas, transport, backend=BACKEND)


def from_the_cpu():
    model = regraft.compile(models.llama(), options=SHARD_ALL)
    assert {parameter.device for parameter in model.parameters()} == {torch.empty(0).cuda().device}
    next_token(model, torch.Generator()).backward()


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_a_group_with_two_backends_trains_on_the_gpu():
    on_ranks(2, from_the_cpu, backend="cpu:gloo,cuda:nccl")


def under_autocast(loss, dtype):
    torch.manual_seed(0)
    reference = llama()
    model = regraft.compile(copy.deepcopy(reference), [*SCHEDULED, "fuse"], options=SHARD_ALL)
    for step in range(3):
        for trained, ranks in ((reference, [0, 1]), (model, [dist.get_rank()])):
            trained.zero_grad()
            for rank in ranks:
                with torch.autocast(DEVICE, dtype):
                    own = loss(trained, torch.Generator().manual_seed(10 * rank + step))
                (own * 64 / len(ranks)).backward()
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            assert (whole(ours.grad) - theirs.grad).norm() < 0.05 * theirs.grad.norm()
    assert regraft.report(model).uncompiled == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("loss", [next_token, padded_tokens])
def test_autocast(loss, dtype):
    on_ranks(2, under_autocast, loss, dtype, backend=BACKEND)


def offload_everything():
    torch.manual_seed(0)
    reference = llama()
    rules = [*SCHEDULED, "recompute", *OFFLOADS]
    model = regraft.compile(copy.deepcopy(reference), rules, options=LEAST | SHARD_ALL)
    for trained, ranks in ((reference, [0, 1]), (model, [dist.get_rank()])):
        optimizer = torch.optim.AdamW(trained.parameters(), 0.01, eps=1e-2)
        if trained is model:
            regraft.attach(model, optimizer)
        for step in range(3):
            for rank in ranks:
                generator = torch.Generator().manual_seed(10 * rank + step)
                (next_token(trained, generator) / len(ranks)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, reference)
    assert "comm.offload" in regraft.report(model).graphs[-1]
    assert all(is_offloaded(parameter.to_local()) for parameter in model.parameters())
    assert all(is_offloaded(state["exp_avg"].to_local()) for state in optimizer.state.values())


def test_recomputing_and_every_offload():
    on_ranks(2, offload_everything, backend=BACKEND)


def share_the_batch(name):
    model = train_like_one_process(llama, padded_tokens, [name, "fuse"], {}, sharing=2)
    assert all('group="model"' in graph for graph in regraft.report(model).graphs)
    with pytest.raises(regraft.Error, match="were given different inputs"):
        model(input_ids=torch.full((2, 4), dist.get_rank(), device=DEVICE))


@pytest.mark.parametrize("name", ["tensor_parallel", "sequence_parallel"])
def test_ranks_that_share_a_batch(name):
    on_ranks(2, share_the_batch, name, backend=BACKEND)


def test_the_trainer(tmp_path):
    on_ranks(2, fine_tune, tmp_path, GPU, backend=BACKEND)


def test_an_exception_reaches_every_rank():
    on_ranks(2, raise_and_go_on, SCHEDULED, DEVICE, backend=BACKEND)


@pytest.mark.parametrize("transport", ["torch", "nccl"][: 1 + GPU])
def test_a_rank_that_deviates_stands_in(transport):
    on_ranks(2, deviate_in_a_steady_job, SCHEDULED, DEVICE, transport, backend=BACKEND)


def never_waits(rules):
    model = regraft.compile(llama(), rules, options=SHARD_ALL if "zero3" in rules else {})
    ids = torch.randint(models.VOCABULARY, (2, 8), generator=torch.Generator()).to(DEVICE)
    for step in range(4):
        torch.cuda.set_sync_debug_mode("error" if step == 3 else "default")
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(input_ids=ids, attention_mask=ids > 3, labels=ids).loss
        loss.backward()
        model.zero_grad()
    torch.cuda.set_sync_debug_mode("default")


@pytest.mark.skipif(not GPU, reason="needs a GPU")
@pytest.mark.parametrize("rules", [[*SCHEDULED, "fuse"], ["tensor_parallel"]])
def test_a_steady_step_never_drains_the_gpu(rules):
    on_ranks(2, never_waits, rules, backend=BACKEND)
