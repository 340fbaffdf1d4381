import os
import subprocess
from pathlib import Path

import pytest

os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")

ROOT = Path(__file__).parents[2]


def pytest_addoption(parser):
    parser.addoption("--update", action="store_true", help="rewrite the golden files")


@pytest.fixture
def root():
    return ROOT


@pytest.fixture
def command(tmp_path):
    """Runs `regraft` in a scratch folder, and checks its exit status."""

    def run(*arguments, status=0, cwd=tmp_path, **options):
        words = ["regraft", *map(str, arguments)]
        done = subprocess.run(
            words, cwd=cwd, capture_output=True, text=True, timeout=300, **options
        )
        assert status is None or done.returncode == status, done.stderr
        return done

    return run
