"""Says what a GPU's machine has, or all that it lacks. With an argument it may lack the GPU."""

import importlib.util
import platform
import sys
from importlib.metadata import version

NEEDED = (
    "torch",
    "transformers",
    "accelerate",
    "peft",
    "safetensors",
    "pybind11",
    "pytest",
    "xdist",
)


def main():
    if tuple(map(int, platform.python_version_tuple()[:2])) < (3, 11):
        sys.exit("dev gpu: it needs Python 3.11 or later; set PYTHON.")
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        sys.exit(
            f"dev gpu: {sys.executable} cannot import {', '.join(missing)}; "
            "install them, or put their wheels into .gpu."
        )
    import torch

    if not torch.backends.cuda.is_built():
        sys.exit(f"dev gpu: {sys.executable} has no CUDA build of PyTorch; set PYTHON.")
    gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    if not gpus and len(sys.argv) == 1:
        sys.exit("dev gpu: PyTorch finds no GPU.")
    print(
        f"{', '.join(gpus) or 'No GPU'}; Python {platform.python_version()}, "
        f"PyTorch {torch.__version__}, NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}, "
        f"transformers {version('transformers')}"
    )


main()
