"""Stream programs as users see them, and training on streams that are held back at random."""

import os

import pytest
import torch
import torch.distributed as dist

import regraft
from models import Pair, llama, next_token
from ranks import on_ranks, train_like_one_process

ON_A_GPU = """regraft 1
graph g {
  %x = input : f32[4]@cuda:0
  %ones = aten.ones([4], device=cuda:0) : f32[4]@cuda:0
  %y = aten.add.Tensor(%x, %ones) : f32[4]@cuda:0
  %out = comm.copy(%y, cpu) : f32[4]
  %host = comm.wait(%out) : f32[4]
  %in = comm.copy(%host, cuda:0) : f32[4]@cuda:0
  %back = comm.wait(%in) : f32[4]@cuda:0
  %z = aten.sub.Tensor(%back, %x) : f32[4]@cuda:0
  %last = comm.copy(%z, cpu) : f32[4]
  %read = comm.wait(%last) : f32[4]
  return %read
}
"""
STEPS = {
    "zero3": ("rules/samples/layers.graph", "-rzero3"),
    "schedule": ("rules/samples/layers.graph", "-rzero3", "-rschedule", "-Dmemory_budget=min"),
    "buckets": ("tests/golden/inputs/small.graph", "-rzero3", "-rschedule", "-Dmin_shard_bytes=0"),
}


@pytest.mark.parametrize("name", [*STEPS, "copies"])
def test_the_stream_program_is_the_golden_one(command, root, name):
    """REGRAFT_UPDATE=1 writes them anew."""
    graph = ON_A_GPU
    if name in STEPS:
        graph = command("rewrite", *STEPS[name], "-Dworld=2", cwd=root).stdout
    printed = command("run", "-", "--streams", input=graph).stdout
    golden = root / f"tests/golden/streams/{name}.txt"
    if os.environ.get("REGRAFT_UPDATE"):
        golden.write_text(printed)
    assert printed == golden.read_text()


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param(
            "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
        ),
    ],
)
def test_a_graph_of_a_gpu_runs_on_the_given_device(command, device):
    printed = command("run", "-", "--device", device, input=ON_A_GPU).stdout
    assert printed == "output.0 : f32[4] = [1, 1, 1, 1]\n"


def test_a_device_that_is_not_there_is_an_error(forked):
    def refusal(*words):
        return forked("run", "-", "--device", *words, input=ON_A_GPU, status=1).stderr

    assert "the device is cpu, cuda or cuda:INDEX, not 'tpu'" in refusal("tpu")
    assert "takes a GPU of its own" in refusal("cuda:1", "--ranks", 2)
    built = torch.backends.cuda.is_built()
    assert ("needs 100 GPUs" if built else "a CUDA build of PyTorch") in refusal("cuda:99")


def train_on_delayed_streams():
    os.environ["REGRAFT_STREAM_THREADS"] = str(1 + dist.get_rank())
    train_like_one_process(lambda: llama(layers=1), next_token, ["zero3", "schedule"])


def test_training_on_delayed_streams_matches_one_process():
    on_ranks(2, train_on_delayed_streams)


def test_wrong_settings_are_errors(monkeypatch):
    with pytest.raises(regraft.Error, match="there is no transport 'mpi'"):
        regraft.compile(Pair(), transport="mpi")
    with pytest.raises(regraft.Error, match="for a process group on GPUs"):
        regraft.compile(Pair(), transport="nccl")
    monkeypatch.setenv("REGRAFT_STREAM_THREADS", "yes")
    with pytest.raises(regraft.Error, match="is a seed"):
        regraft.compile(Pair())
