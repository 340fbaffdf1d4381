"""Installs regraft into a new environment, from a wheel and from a git URL, and uses it there.

Usage: install.py [conda | pypi [TORCH [TRANSFORMERS]]], with versions that default to the newest.
The git URL gives the last commit.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CONDA_PACKAGES = [
    "pytorch-cpu>=2.11",  # first, or the solver takes an old one for the sake of the newest Python
    "pip",
    "cxx-compiler",
    "libboost-headers",
    "cli11",
    "nlohmann_json",
]
HEADERS = ["include/boost", "include/CLI", "include/nlohmann"]
HEADERS += ["share/cmake/CLI11", "share/cmake/nlohmann_json"]
RENDEZVOUS = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
SYSTEM_PATH = "/usr/local/cuda/bin:/usr/local/bin:/usr/bin:/bin"


def make_environment(prefix, source, version=None):
    if source == "conda":
        tool = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))))
        words = ["create", "-qy", "-p", prefix, "--override-channels", "-c", "conda-forge"]
        subprocess.run([tool, *words, *CONDA_PACKAGES], check=True)
    else:
        # PyPI's wheels load the system's C++ library, so the system's Python and compiler build.
        subprocess.run([os.environ.get("PYTHON", "python3"), "-m", "venv", prefix], check=True)
        torch = f"torch=={version}" if version else "torch"
        subprocess.run([prefix / "bin/pip", "install", "-q", torch], check=True)


def lend_headers(folder):
    """Those of the development environment, for a system that has none. Gives their prefix."""
    for part in HEADERS:
        if Path(sys.prefix, part).is_dir():
            shutil.copytree(Path(sys.prefix, part), folder / part)
    return str(folder)


class User:
    """Runs commands in the environment, with nothing of the checkout's on any path."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "REGRAFT"))}
        self.env |= {"PATH": f"{folder}/env/bin:{SYSTEM_PATH}", "GLOO_SOCKET_IFNAME": "lo"}
        # These only let ccache serve the second build.
        self.env |= {"TMPDIR": str(folder), "CCACHE_BASEDIR": str(folder), "SKBUILD_BUILD_DIR": "b"}
        for name in ("CMAKE_CXX_COMPILER_LAUNCHER", "CMAKE_CUDA_COMPILER_LAUNCHER"):
            if name in self.env:
                self.env[name] = shutil.which(self.env[name])

    def run(self, *words, **variables):
        print("$", *words, flush=True)
        done = subprocess.run(
            words, cwd=self.folder, env=self.env | variables, capture_output=True, text=True
        )
        if done.returncode != 0:
            sys.exit(done.stdout + done.stderr)
        return done.stdout

    def try_out(self):
        rewrite = "rewrite", "linear.graph", "-r", "zero3", "-D", "world=2"
        sharded = self.run("regraft", *rewrite)
        assert "comm.all_gather" in sharded
        (self.folder / "sharded.graph").write_text(sharded)
        assert "grad" in self.run("regraft", "run", "sharded.graph")
        torchrun = "torchrun", "--nproc-per-node=2", *RENDEZVOUS
        print(self.run(*torchrun, "train.py"), end="")
        shutil.rmtree(self.folder / "tuned", ignore_errors=True)
        job = "distilbert/distilgpt2", "README.md", "--steps=2", "--length=32", "--output=tuned"
        printed = self.run(*torchrun, "finetune.py", *job)
        assert "step 2 loss" in printed and "generated:" in printed, printed
        version = self.run("python", "-c", "import transformers; print(transformers.__version__)")
        print(f"{printed}It fine-tunes, with transformers {version}", end="")

        home = Path(self.run("python", "-c", "import regraft; print(*regraft.__path__)").strip())
        moved = self.folder / "elsewhere é" / "regraft"
        moved.parent.mkdir(exist_ok=True)
        home.rename(moved)
        assert self.run("regraft", *rewrite, PYTHONPATH=str(moved.parent)) == sharded
        load = "import regraft; regraft.RuleSet('zero3', {'world': 2})"
        self.run("python", "-c", load, PYTHONPATH=str(moved.parent))
        moved.rename(home)
        self.run("pip", "uninstall", "-y", "regraft")


def main(source="conda", version=None, transformers=None):
    with tempfile.TemporaryDirectory(prefix="regraft-package-") as name:
        folder = Path(name)
        make_environment(folder / "env", source, version)
        examples = (f"docs/examples/{name}" for name in ("linear.graph", "finetune.py"))
        for file in (*examples, "README.md", "tests/packaging/train.py"):
            shutil.copy(ROOT / file, folder)
        user = User(folder)
        if source != "conda":
            user.env["CMAKE_PREFIX_PATH"] = lend_headers(folder / "headers")
        user.run("pip", "install", "build", *[f"transformers=={transformers}"] * bool(transformers))
        user.run("python", "-m", "build", "--sdist", "--outdir", "dist", ROOT)
        (sdist,) = folder.glob("dist/*.tar.gz")
        user.run("pip", "wheel", "--no-cache-dir", "--no-deps", "-w", "dist", sdist)
        (wheel,) = folder.glob("dist/*.whl")
        names = zipfile.ZipFile(wheel).namelist()
        assert {"regraft/py.typed", "regraft/_engine.pyi", "regraft/rules/zero3.rules"} <= {*names}
        print(f"{wheel.name}: {wheel.stat().st_size / 1e6:.1f} MB")
        for requirement in (f"{wheel}[transformers]", f"git+{ROOT.as_uri()}"):
            user.run("pip", "install", "--no-cache-dir", requirement)
            user.try_out()


if __name__ == "__main__":
    main(*sys.argv[1:])
