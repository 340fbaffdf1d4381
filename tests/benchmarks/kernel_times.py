"""Each kernel's forward and backward, beside the eager operators that it replaces and Inductor."""

import statistics
import sys
import time
from pathlib import Path

import torch

import regraft._compat.kernels  # noqa: F401 (it registers the operators)

sys.path.append(str(Path(__file__).parents[1] / "python"))
from references import REFERENCES

# Sequences, their length, heads, a head's width, the MLP's width and the vocabulary.
SIZES = {"cpu": (2, 128, 8, 64, 1408, 8000), "cuda": (4, 2048, 32, 128, 14336, 128256)}
ROUNDS, CALLS = 15, 10


def arguments_of(device, dtype):
    batch, length, heads, head, inner, vocabulary = SIZES[device]

    def draw(*shape, learned=True):
        return torch.randn(shape, device=device, dtype=dtype, requires_grad=learned)

    query = draw(batch, length, heads, head, learned=False).transpose(1, 2).requires_grad_()
    targets = torch.randint(vocabulary, (batch * length,), device=device)
    return {
        "rms_norm": (draw(batch, length, heads * head), draw(heads * head), 1e-6),
        "swiglu": (draw(batch, length, inner), draw(batch, length, inner)),
        "rotary": (query, *(draw(1, 1, length, head, learned=False) for _ in range(2))),
        "cross_entropy": (draw(batch * length, vocabulary), targets, -100),
    }


def microseconds(functions, arguments):
    """The functions take turns, and each figure is a median."""
    learned = [a for a in arguments if torch.is_tensor(a) and a.requires_grad]
    tangent = torch.randn_like(functions[0](*arguments))
    times = [[] for _ in functions]
    for _ in range(ROUNDS):
        for function, own in zip(functions, times, strict=True):
            start = time.perf_counter()
            for _ in range(CALLS):
                torch.autograd.grad(function(*arguments), learned, tangent)
            if tangent.is_cuda:
                torch.cuda.synchronize()
            own.append((time.perf_counter() - start) / CALLS * 1e6)
    return [statistics.median(own) for own in times]


def report(device="cpu"):
    torch.set_num_threads(1)
    print("\n| Kernel | dtype | regraft, µs | Eager | Inductor |\n|---|---|---|---|---|")
    for dtype in (torch.float32, torch.bfloat16):
        for name, arguments in arguments_of(device, dtype).items():
            op, eager = getattr(torch.ops.regraft, name).default, REFERENCES[name]
            kernel = (lambda *given, op=op: op(*given)[0]) if name == "cross_entropy" else op
            ours, *others = microseconds([kernel, eager, torch.compile(eager)], arguments)
            cells = " | ".join(f"{other:,.0f} ({other / ours:.1f} times)" for other in others)
            print(f"| {name} | {str(dtype).removeprefix('torch.')} | {ours:,.0f} | {cells} |")
