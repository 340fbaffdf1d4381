"""Applies swish.rules to a live model."""

from pathlib import Path

import kernels  # noqa: F401  (registers the operator)
import torch

import regraft

model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.SiLU())
regraft.compile(model, rules=[Path(__file__).with_name("swish.rules")])
model(torch.randn(4, 8)).sum().backward()
print(regraft.report(model).fired)
