"""Runs clang-tidy on every translation unit, but not again on one that passed and has not changed.

Usage: python .ci/tidy.py BUILD CACHE
"""

import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def fingerprint(unit: dict[str, str], build: Path) -> str:
    """Covers the checks, the flags and our own sources. The flags name the environment."""
    target = os.path.relpath(build / unit["output"], build)
    listing = subprocess.check_output(["ninja", "-C", build, "-t", "deps", target], text=True)
    used = {(build / path).resolve() for path in re.findall(r"^ +(.+)$", listing, re.MULTILINE)}
    ours = sorted(path for path in used | {Path(unit["file"])} if path.is_relative_to(ROOT))
    digest = hashlib.sha256(unit["command"].replace(str(ROOT), "").encode())
    for path in [ROOT / ".clang-tidy", *ours]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def passes(unit: dict[str, str], build: Path, cache: Path) -> bool:
    stamp = cache / fingerprint(unit, build)
    if stamp.exists():
        return True
    # The build's compiler searches its own environment's headers without being told.
    headers = Path(sys.prefix, "include")
    command = [
        "clang-tidy",
        "--quiet",
        f"-p={build}",
        f"--extra-arg=-isystem{headers}",
        unit["file"],
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        print(done.stdout or done.stderr, flush=True)
        return False
    stamp.touch()
    return True


def main() -> int:
    build, cache = (Path(argument).resolve() for argument in sys.argv[1:])
    cache.mkdir(parents=True, exist_ok=True)
    # Clang does not take nvcc's flags. The CPU's kernels bring in all but the launching.
    units = json.loads((build / "compile_commands.json").read_text())
    units = [unit for unit in units if not unit["file"].endswith(".cu")]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda unit: passes(unit, build, cache), units))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
