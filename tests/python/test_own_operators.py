"""A user's own operators, from a folder outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

TRITON_KERNEL = """
import torch, triton, triton.language as tl

@triton.jit
def square_kernel(source, target, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + at, mask=at < count)
    tl.store(target + at, x * x * (tl.sigmoid(tl.zeros_like(x)) * 2), mask=at < count)

@torch.library.triton_op("mine::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    result = torch.empty_like(x)
    grid = (triton.cdiv(x.numel(), 64),)
    torch.library.wrap_triton(square_kernel)[grid](x, result, x.numel(), 64)
    return result
"""


@pytest.fixture
def folder(root, tmp_path):
    shutil.copytree(root / "docs/examples/own_operator", tmp_path, dirs_exist_ok=True)
    return tmp_path


def test_an_operator_a_rule_a_golden_test_and_a_live_model(command, folder):
    declared = (folder / "kernels.ops").read_text()
    (folder / "kernels.ops").unlink()
    command("ops", "kernels.py", "-o", "kernels.ops")
    assert (folder / "kernels.ops").read_text() == declared
    command("fmt", "--check")
    assert "300 graphs" in command("verify", "swish.rules", "--import", "kernels").stdout
    assert command("test").stdout == "1 passed\n"
    live = subprocess.check_output([sys.executable, "train.py"], cwd=folder, text=True)
    assert live == "{'use_swish': 1}\n"


def test_run_needs_the_import(command, folder):
    graph = """regraft 1
        graph g {
          %x = constant [1.0] : f32[1]
          %y = aten.silu(%x) : f32[1]
          return %y
        }"""
    rewritten = command("rewrite", "-", "-r", "swish.rules", input=graph).stdout
    assert "--import" in command("run", "-", input=rewritten, status=1).stderr
    printed = command("run", "-", "--import", "kernels.py", "--ranks", 2, input=rewritten).stdout
    assert "rank 1: output.0 : f32[1] = [0.731059]" in printed


def test_a_module_that_fails_or_registers_nothing_is_named(command, tmp_path):
    (tmp_path / "bad.py").write_text("print('hello')\n1 / 0")
    done = command("ops", "bad.py", status=1)
    assert (done.stdout, done.stderr) == (
        "",
        "hello\nbad.py: error: ZeroDivisionError: division by zero\n",
    )
    assert "json registers no operator" in command("ops", "json", status=1).stderr


def test_a_triton_kernel_runs_in_the_interpreter(command, tmp_path):
    paths = [os.environ["PYTHONPATH"], os.environ.get("REGRAFT_TEST_TRITON", "")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    if subprocess.run(
        [sys.executable, "-c", "import triton"], env=env, capture_output=True
    ).returncode:
        pytest.skip("Triton is not installed, nor in the folder $REGRAFT_TEST_TRITON")
    (tmp_path / "squares.py").write_text(TRITON_KERNEL)
    (tmp_path / "my.rules").write_text("""
        rule dense: aten.mul.Tensor(x, x) => mine.square(x) : type(x)
          where dtype(x) == f32 and contiguous(x)
        rule any_strides: aten.square(x) => mine.square(x) : type(x)
          where dtype(x) == f32 and numel(x) < 9""")
    done = command("verify", "my.rules", "--import", "squares.py", "--tries", 60, env=env, status=1)
    assert [line.split()[:2] for line in done.stdout.splitlines()[:2]] == [
        ["ok", "dense"],
        ["WRONG", "any_strides"],
    ]
