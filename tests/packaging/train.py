"""Trains on torchrun's ranks with an installed regraft, and compares that with plain PyTorch."""

import copy
import platform

import torch
import torch.distributed as dist
from torch import nn

import regraft

dist.init_process_group("gloo")
torch.manual_seed(0)
plain = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))
batch = torch.randn(8, 64)
model = regraft.compile(copy.deepcopy(plain), rules=["zero3", "schedule"])
for trained, rows in ((plain, batch), (model, batch.chunk(2)[dist.get_rank()])):
    optimizer = torch.optim.SGD(trained.parameters(), lr=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        trained(rows).square().mean().backward()
        optimizer.step()
for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
    torch.testing.assert_close(ours.full_tensor(), theirs)
assert "comm.all_gather" in regraft.report(model).graphs[0]
assert regraft.report(model).uncompiled == []
torch.testing.assert_close(torch.compile(torch.sin, backend="regraft")(batch), batch.sin())
if dist.get_rank() == 0:
    print(f"It matches, on Python {platform.python_version()} and PyTorch {torch.__version__}.")
dist.destroy_process_group()
