"""Runs a function on local ranks, and compares their training with one process's."""

import copy
import datetime
import multiprocessing
import os
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_map_only

import regraft

SHARD_ALL = {"min_shard_bytes": 0}

# Forked from a server that has imported everything, so a rank starts at once.
# In Python 3.12.3 that server does not get this process's path.
os.environ["PYTHONPATH"] = f"{os.environ.get('PYTHONPATH', '')}:{Path(__file__).parent}"
multiprocessing.get_context("forkserver").set_forkserver_preload(["preload"])


def on_ranks(world, function, *arguments, backend="gloo"):
    with tempfile.TemporaryDirectory() as folder:
        ranks = start_ranks(world, folder, function, *arguments, backend=backend)
        while not ranks.join():
            pass


def start_ranks(world, folder, function, *arguments, backend="gloo"):
    given = (world, backend, folder, function, arguments)
    return torch.multiprocessing.start_processes(_main, given, world, False, False, "forkserver")


def _main(rank, world, backend, folder, function, arguments):
    if "nccl" in backend:
        take_a_gpu(rank, world)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, world, rank)
    function(*arguments)
    dist.barrier()
    dist.destroy_process_group()


def as_under_torchrun():
    rank, world = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.setdefault("LOCAL_RANK", rank)
    os.environ.update(RANK=rank, WORLD_SIZE=world, LOCAL_WORLD_SIZE=world, MASTER_ADDR="127.0.0.1")


def in_turn(*functions):
    """Starting the ranks takes longer than many a check."""
    for function in functions:
        function()


def take_a_gpu(rank, world):
    """NCCL lets ranks share a GPU only if each takes itself for another host."""
    gpus = torch.cuda.device_count()
    os.environ["LOCAL_RANK"] = str(rank % gpus)
    if world > gpus:
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_NET="Socket")
    torch.cuda.set_device(rank % gpus)


def forked_command(words, cwd, text):
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("in", "out", "err")]
        streams[0].write_text(text)
        context = multiprocessing.get_context("forkserver")
        process = context.Process(target=_command, args=(words, cwd, streams))
        process.start()
        process.join(300)
        process.kill()
        process.join()
        printed = [file.read_text() for file in streams[1:]]
        return subprocess.CompletedProcess(words, process.exitcode, *printed)


def _command(words, cwd, streams):
    os.chdir(cwd)
    sys.argv, sys.stdin = words, streams[0].open()
    for number in (1, 2):
        os.dup2(os.open(streams[number], os.O_WRONLY | os.O_CREAT), number)
    runpy.run_module("regraft", run_name="__main__")


def train_like_one_process(
    build, loss, rules=("zero3",), options=SHARD_ALL, steps=3, sharing=1, **others
):
    """`loss(model, generator)` is the loss of one batch, which `sharing` ranks have. Returns the
    compiled model."""
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(0)
    reference = build()
    model = copy.deepcopy(reference)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(rank)  # compile must undo this, as it starts from rank 0's values
    regraft.compile(model, rules=rules, options=options, **others)

    for trained, ranks in ((reference, range(world // sharing)), (model, [rank // sharing])):
        optimizer = torch.optim.SGD(trained.parameters(), 0.1, momentum=0.9, weight_decay=0.1)
        for step in range(steps):
            for each in ranks:
                (
                    loss(trained, torch.Generator().manual_seed(100 * each + step)) / len(ranks)
                ).backward()
            nn.utils.clip_grad_norm_(trained.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    assert_same_weights(model, reference)
    return model


def compiled(model, rules=("zero3",), **options):
    return regraft.compile(model, rules, options=(SHARD_ALL if "zero3" in rules else {}) | options)


def seeded(rank, step):
    return torch.Generator().manual_seed(100 * rank + step)


def steps(model, ranks, loss, optimizer=None, count=3):
    """Takes the batches of these ranks. Weight decay tells a zero gradient from None."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.1)
    for step in range(count):
        for rank in ranks:
            (loss(model, seeded(rank, step)) / len(ranks)).backward()
        optimizer.step()
        optimizer.zero_grad()


def like_one_process(
    build, loop, rules=("zero3", "schedule"), options=None, tolerance=2e-5, sharing=1, **others
):
    """`loop(model, ranks)` takes the batches of those ranks, and may give values to compare.
    Returns the compiled model."""
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(0)
    reference = copy.deepcopy(model := build())
    expected = loop(reference, range(world // sharing))
    options = (SHARD_ALL if "zero3" in rules else {}) | (options or {})
    regraft.compile(model, rules=rules, options=options, **others)
    assert_same(loop(model, [rank // sharing]), expected, tolerance)
    assert_same_weights(model, reference, tolerance)
    return model


def assert_same(actual, expected, tolerance=2e-5):
    def plain(values):
        return tree_map_only(torch.Tensor, lambda t: whole(t).detach().clone(), values)

    torch.testing.assert_close(plain(actual), plain(expected), atol=tolerance, rtol=tolerance)


def assert_same_weights(model, reference, tolerance=2e-5):
    actual = {name: whole(parameter) for name, parameter in model.named_parameters()}
    expected = dict(reference.named_parameters())
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def collectives(model):
    """The operator of each collective in each graph."""
    found = (re.findall(r"= comm\.(all_\w+|reduce_\w+)", g) for g in regraft.report(model).graphs)
    return [name for names in found for name in names]


def whole(parameter):
    return parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter
