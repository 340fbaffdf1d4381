import contextlib
import gc
import os
import pty
import shutil
import subprocess
from pathlib import Path

import pytest

os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
# A process that has asked CUDA itself whether there is a GPU cannot fork ranks that use one.
os.environ.update(NCCL_SOCKET_IFNAME="lo", PYTORCH_NVML_BASED_CUDA_CHECK="1")
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1")  # which TRL sends

ROOT = Path(__file__).parents[2]


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked as slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("slow"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_collection_finish():
    gc.freeze()  # as preload.py does for the ranks


@pytest.fixture(scope="session", autouse=True)
def graph_cache(tmp_path_factory):
    """The tests share one, which is neither the user's nor that of an earlier run."""
    os.environ["REGRAFT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


def slow(*arguments):
    """A case of a parametrized test that is left to `--slow`."""
    return pytest.param(*arguments, marks=pytest.mark.slow)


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


@pytest.fixture
def forked(tmp_path):
    """As `command`, for the subcommands that need PyTorch, with no wait for its import."""
    from ranks import forked_command

    def run(*arguments, status=0, input=""):
        done = forked_command(["regraft", *map(str, arguments)], tmp_path, input)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def on_terminal(tmp_path):
    """Runs `regraft` on a pseudo-terminal, and gives all that it wrote there."""

    def run(*arguments, **variables):
        ours, theirs = pty.openpty()
        words = ["regraft", *map(str, arguments)]
        env = os.environ | {"TERM": "xterm", "NO_COLOR": ""} | variables
        with subprocess.Popen(words, cwd=tmp_path, stdout=theirs, stderr=theirs, env=env):
            os.close(theirs)
            written = b""
            with open(ours, "rb", buffering=0) as screen, contextlib.suppress(OSError):
                while chunk := screen.read(4096):
                    written += chunk
        return written.decode()

    return run


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not binary or not driver:
        pytest.skip("chromium and chromedriver are not on the path")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    for flag in ("headless", "no-sandbox", "disable-dev-shm-usage", "window-size=1500,1000"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome
