"""Runs tasks in processes of their own, as a kernel may crash on arguments that are made up."""

import multiprocessing
import os
import resource
import signal
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_MEMORY_PER_TASK = 4 * 2**30
_SECONDS_PER_TASK = 600


def isolated(tasks: Sequence[Callable[[], T]]) -> Iterator[T | str]:
    """Each task's result in order, or else how its process ended. One runs on each core."""
    context = multiprocessing.get_context("fork")
    waiting, cores = deque(tasks), len(os.sched_getaffinity(0))
    running: deque[tuple[BaseProcess, Connection]] = deque()
    try:
        while waiting or running:
            while waiting and len(running) < cores:
                receiver, sender = context.Pipe(duplex=False)
                started = context.Process(target=_serve, args=(waiting.popleft(), sender))
                started.start()
                sender.close()
                running.append((started, receiver))
            process, receiver = running[0]
            try:
                result = receiver.recv()
            except EOFError:
                process.join()
                result = _ending(process.exitcode or 0)
            process.join()
            running.popleft()
            yield result
    finally:
        for process, _ in running:
            process.kill()


def _serve(task: Callable[[], object], sender: Connection) -> None:
    signal.alarm(_SECONDS_PER_TASK)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if soft == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (mapped + _MEMORY_PER_TASK, hard))
    with open(os.devnull, "w") as nowhere:  # kernels have much to say about such arguments
        for stream in (sys.stdout, sys.stderr):
            os.dup2(nowhere.fileno(), stream.fileno())
    try:
        result = task()
    except Exception:
        result = traceback.format_exc()
    signal.alarm(0)
    sender.send(result)


def _ending(code: int) -> str:
    if code == -signal.SIGALRM:
        return f"it took over {_SECONDS_PER_TASK} seconds"
    return f"its process ended with {signal.Signals(-code).name if code < 0 else f'status {code}'}"
