"""The subcommands of `regraft` that need PyTorch. The native command hands them over to this."""

import argparse
import signal
import sys
from pathlib import Path

from regraft._capture_command import capture_command
from regraft._errors import Error
from regraft._run_command import run_command


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive integer")
    return int(text)


def _size(text: str) -> tuple[str, int]:
    symbol, _, value = text.partition("=")
    if not symbol.isidentifier() or not value.isdecimal():
        raise argparse.ArgumentTypeError(f"write SYMBOL=NUMBER, not '{text}'")
    return symbol, int(value)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="regraft")
    commands = parser.add_subparsers(required=True)

    run = commands.add_parser(
        "run",
        description="Execute a graph file on the runtime, and print its outputs and gradients.",
        epilog="Example: regraft rewrite step.graph -r zero3 -D world=2 | regraft run - --ranks 2",
    )
    run.set_defaults(command=run_command)
    add = run.add_argument
    add("file", metavar="GRAPH", help="the graph file, or - for standard input")
    add(
        "--ranks",
        type=_positive,
        metavar="N",
        help="local ranks (default: as the graph is planned)",
    )
    add("--device", default="cpu", help="the device to run on; only cpu is supported")
    add("--graph", metavar="NAME", help="which graph of the file to run")
    add("--inputs", type=Path, metavar="FILE", help="a safetensors file of inputs, by name")
    add("--seed", type=int, default=0, help="for the inputs that are not given (default: 0)")
    add("--size", type=_size, action="append", default=[], metavar="SYMBOL=N", help="default: 4")
    add("-o", "--output", type=Path, metavar="FILE", help="also write the results as safetensors")

    capture = commands.add_parser(
        "capture",
        description="Write a model's training step as a graph file.",
        epilog="Example: regraft capture config.json --length 512 -o llama.graph",
    )
    capture.set_defaults(command=capture_command)
    add = capture.add_argument
    add(
        "source",
        help="FILE.py:FUNCTION or MODULE:FUNCTION that returns a model and its inputs; a .pt2 "
        "file of torch.export; or a Hugging Face config, as a file, a folder or a model's name",
    )
    add("-o", "--output", default="-", metavar="FILE", help="write the graph to a file")
    add("--batch", type=_positive, default=1, help="for a config: sequences (default: 1)")
    add("--length", type=_positive, default=128, help="for a config: tokens in each (default: 128)")
    add(
        "--dtype", choices=["f32", "bf16", "f16"], default="f32", help="for a config (default: f32)"
    )
    add("--dynamic", action="store_true", help="for a config: make the length symbolic")
    return parser


def main() -> int:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly under `| head`, as the command does
    arguments = _parser().parse_args()
    try:
        arguments.command(arguments)
    except Error as error:
        located = ": error: " in str(error)
        print(error if located else f"regraft: error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
