"""Reading files, and writing them so that a failure leaves the old content."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from regraft._support.errors import Error


def read_input(file: str) -> tuple[str, bytes]:
    """The name for messages, and the content. "-" is standard input."""
    if file.lower().endswith(".onnx"):
        raise Error(f"{file}: error: this command takes a graph file, and no ONNX model")
    try:
        return (
            ("<stdin>", sys.stdin.buffer.read()) if file == "-" else (file, Path(file).read_bytes())
        )
    except OSError as error:
        raise Error(f"{file}: error: cannot read the file: {error.strerror}") from error


def check_output(file: str, inputs: Iterable[str]) -> None:
    """Before long work: the file must have a folder to go in, and be none of the inputs."""
    path = Path(file)
    if not path.parent.is_dir():
        raise Error(f"{file}: error: cannot write the file: there is no folder {path.parent}")
    if path.exists() and any(Path(given).exists() and path.samefile(given) for given in inputs):
        raise Error(f"{file}: error: the output would overwrite an input")


def write_output(file: str, text: str) -> None:
    """The file "-" is standard output."""
    content = text.encode(errors="backslashreplace")
    if file == "-":
        sys.stdout.buffer.write(content)
    else:
        write_atomically(Path(file), content)


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block ends well."""
    try:
        if path.exists() and not path.is_file():
            with path.open("wb") as file:  # a device or a pipe, which cannot be renamed over
                yield file
        else:
            yield from _replace(path.resolve())
    except OSError as error:
        raise Error(f"{path}: error: cannot write the file: {error.strerror}") from error


def _replace(path: Path) -> Iterator[BinaryIO]:
    temporary = path.with_name(f".regraft-{os.getpid()}-{abs(hash(path.name))}")
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
