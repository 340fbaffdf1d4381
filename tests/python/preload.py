"""What every rank would otherwise do for itself, done once in the server that they fork from."""

import gc

import torch

import models
import regraft._api  # noqa: F401

if not torch.backends.cuda.is_built():  # a process that has touched CUDA cannot fork
    torch.compile(lambda layer, x: layer(x).sum(), backend="aot_eager")(
        torch.nn.Linear(models.WIDTH, 1), torch.ones(2, models.WIDTH)
    )
    torch.compiler.reset()
gc.collect()
gc.freeze()  # each compile ends with a collection, which would go through all of PyTorch
