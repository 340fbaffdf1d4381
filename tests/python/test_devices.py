"""Which device a rank takes and how much of it, with doubles for CUDA's answers."""

import os
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import regraft
from models import Pair
from ranks import on_ranks
from regraft._compat import private
from regraft._distributed import devices
from regraft._distributed.hardware import device_memory
from regraft._distributed.mesh_info import MeshInfo, mesh_info_of

GIB = 2**30


@pytest.mark.parametrize(
    ("config", "device"),
    [("cuda:nccl", "cuda"), ("cpu:gloo,cuda:nccl", "cuda"), ("cpu:gloo,cuda:gloo", "cpu")],
)
def test_any_group_with_nccl_trains_on_gpus(config, device):
    with mock.patch.multiple(
        dist, is_initialized=lambda: True, get_backend_config=lambda _: config
    ):
        assert devices.default_device_type(Pair()) == device


def take_gpus():
    rank, mesh = dist.get_rank(), dist.init_device_mesh("cpu", (2,))
    os.environ["LOCAL_RANK"] = str(rank)

    def taken(current=0, held=None, visible=4, first=0, backend="cuda:nccl"):
        place = torch.device("cpu" if held is None else f"cuda:{held}")
        model = types.SimpleNamespace(parameters=lambda: [types.SimpleNamespace(device=place)])
        cuda = {
            "current_device": lambda: current,
            "device_count": lambda: visible,
            "get_device_properties": lambda index: types.SimpleNamespace(uuid=first + index),
            "set_device": (chosen := []).append,
        }
        with (
            mock.patch.multiple(torch.cuda, **cuda),
            mock.patch.object(dist, "get_backend_config", lambda _: backend),
        ):
            devices.take_own_gpu(model, mesh, mesh_info_of(mesh).checker)
        return chosen[0]

    assert taken() == taken(held=0) == rank
    assert taken(current=1 - rank) == taken(held=1 - rank) == 1 - rank
    assert taken(visible=1, first=rank) == taken(backend="cuda:gloo") == 0


def test_ranks_take_the_gpu_that_was_named_or_else_one_each():
    on_ranks(2, take_gpus)


def test_the_automatic_budget_leaves_out_what_others_hold():
    answers = {
        "mem_get_info": lambda: (30 * GIB, 80 * GIB),
        "memory_reserved": lambda: 12 * GIB,
        "memory_allocated": lambda: 10 * GIB,
    }
    with mock.patch.multiple(torch.cuda, **answers):
        assert device_memory(MeshInfo(None, "cuda"), nn.Module()) == 32 * GIB


def without_gloo():
    failing = mock.patch.object(private, "gloo_twin", side_effect=RuntimeError("no route"))
    with failing, pytest.raises(regraft.Error, match=r"GLOO_SOCKET_IFNAME .*\(no route\)"):
        regraft.compile(Pair())


def test_ranks_that_gloo_cannot_connect_are_told_what_to_set():
    on_ranks(2, without_gloo)


def test_a_profile_serves_every_gpu(command, tmp_path):
    """Its keys may also have an index, as those of the first release do."""
    graph = """regraft 1
    graph g {
      %x = input : f32[4]@cuda:3
      %y = aten.sin(%x) : f32[4]@cuda:3
      return %y
    }"""
    for device in ("cuda", "cuda:0"):
        (tmp_path / "p.json").write_text(
            f'{{"regraft_profile": 1, "operators": {{"aten.sin(f32[4]@{device})": 7}}}}'
        )
        assert (
            '"step_seconds": 7'
            in command("plan", "-", "--profile=p.json", "--json=-", input=graph).stdout
        )
