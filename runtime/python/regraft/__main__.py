"""The subcommands of `regraft` that need PyTorch. The native command hands them over to this."""

import argparse
import importlib.util
import os
import pkgutil
import signal
import sys
from pathlib import Path
from typing import Any

from regraft._support.errors import Error
from regraft._support.installation import torch_mismatch


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive integer")
    return int(text)


def _size(text: str) -> tuple[str, int]:
    symbol, _, value = text.partition("=")
    if not symbol.isidentifier() or not value.isdecimal():
        raise argparse.ArgumentTypeError(f"write SYMBOL=NUMBER, not '{text}'")
    return symbol, int(value)


def _definition(text: str) -> tuple[str, str]:
    name, sign, value = text.partition("=")
    if not sign:
        raise argparse.ArgumentTypeError(f"write OPTION=VALUE, not '{text}'")
    return name, value


def _example(text: str) -> tuple[str, str]:
    name, sign, value = text.partition("=")
    if not sign:
        raise argparse.ArgumentTypeError(f"write NAME=VALUE, not '{text}'")
    return name, value


def _add_run_options(command: argparse.ArgumentParser, ranks: str) -> None:
    add = command.add_argument
    add(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="register your own operators first: a module's name, a .py file or a .so file",
    )
    add("--ranks", type=_positive, metavar="N", help=f"local ranks (default: {ranks})")
    add("--seed", type=int, default=0, help="for the inputs that are drawn (default: 0)")
    add("--size", type=_size, action="append", default=[], metavar="SYMBOL=N", help="default: 4")


def _add_run(command: argparse.ArgumentParser) -> None:
    command.description = (
        "Execute a graph file on the runtime, and print its outputs and gradients."
    )
    command.epilog = (
        "Example: regraft rewrite step.graph -r zero3 -D world=2 | regraft run - --ranks 2"
    )
    command.set_defaults(command="_cli.run:run_command")
    add = command.add_argument
    add("file", metavar="GRAPH", help="the graph file, or - for standard input")
    _add_run_options(command, "as the graph is planned")
    add("--device", default="cpu", help="cpu (the default), cuda, or for one rank cuda:INDEX")
    add("--streams", action="store_true", help="print the stream program, and run nothing")
    add("--graph", metavar="NAME", help="which graph of the file to run")
    add("--inputs", type=Path, metavar="FILE", help="a safetensors file of inputs, by name")
    add("-o", "--output", type=Path, metavar="FILE", help="also write the results as safetensors")


def _add_verify(command: argparse.ArgumentParser) -> None:
    command.description = "Find wrong rules by running graphs before and after they fire."
    command.epilog = "Example: regraft verify my.rules step.graph --import my_kernels.py"
    command.set_defaults(command="_verify.command:verify_command")
    add = command.add_argument
    add(
        "inputs",
        nargs="+",
        metavar="SET | GRAPH",
        help="rule sets, and .graph or .onnx files to try them on",
    )
    add("-r", "--rules", action="append", default=[], metavar="SET", help="one more rule set")
    add(
        "-D",
        "--define",
        type=_definition,
        action="append",
        default=[],
        metavar="OPTION=VALUE",
        help="set an option of the rule sets",
    )
    _add_run_options(command, "2 and then 3 for sets with collectives, else 1")
    add("--inputs", dest="given", metavar="FILE", help="a safetensors file with a model's inputs")
    add("--rule", dest="only", action="append", default=[], metavar="NAME", help="only this rule")
    add(
        "--tries",
        type=_positive,
        default=300,
        metavar="N",
        help="graphs to build for each rule (default: 300)",
    )
    add("-o", "--output", metavar="FILE", help="also write the first counterexample to a file")


def _add_capture(command: argparse.ArgumentParser) -> None:
    command.description = "Write a model's training step as a graph file."
    command.epilog = "Example: regraft capture config.json --length 512 -o llama.graph"
    command.set_defaults(command="_cli.capture:capture_command")
    add = command.add_argument
    add(
        "source",
        help="FILE.py:FUNCTION or MODULE:FUNCTION that returns a model and its inputs; a .pt2 "
        "file of torch.export; or a Hugging Face config, as a file, a folder or a model's name",
    )
    add("-o", "--output", default="-", metavar="FILE", help="write the graph to a file")
    add("--batch", type=_positive, help="for a config: sequences (default: 1)")
    add("--length", type=_positive, help="for a config: tokens in each (default: 128)")
    add("--dtype", choices=["f32", "bf16", "f16"], help="for a config (default: f32)")
    add("--autocast", choices=["bf16", "f16"], help="for a config: compute in this dtype")
    add("--dynamic", action="store_true", help="for a config: make the length symbolic")
    add(
        "--stage",
        choices=["layout", "capture", "forward", "step"],
        default="step",
        help="write the graph that this stage's rules see (default: step)",
    )


def _add_ops(command: argparse.ArgumentParser) -> None:
    command.description = "Write the declarations of the operators that a module registers."
    command.epilog = "Example: regraft ops my_kernels.py -o my_kernels.ops"
    command.set_defaults(command="_cli.ops:ops_command")
    command.add_argument("module", help="a module's name, a .py file or a .so file")
    command.add_argument("-o", "--output", default="-", metavar="FILE", help="write them to a file")


def _add_draft(command: argparse.ArgumentParser) -> None:
    command.description = "Write a rule from two Python functions."
    command.epilog = "Example: regraft draft norm.py:spelt norm.py:fused --input 'x=f32[2, 5, 8]'"
    command.set_defaults(command="_cli.draft:draft_command")
    add = command.add_argument
    add("pattern", help="FILE.py:FUNCTION or MODULE:FUNCTION that computes what is to be matched")
    add("replacement", help="the same, for what takes its place")
    add("-o", "--output", default="-", metavar="FILE", help="write the rule to a file")
    add("--name", help="the rule's name (default: the pattern's)")
    add(
        "--stage",
        choices=["forward", "step"],
        default="forward",
        help="write it for this stage's graphs (default: forward)",
    )
    examples = command.add_mutually_exclusive_group().add_argument
    examples(
        "--input",
        type=_example,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an argument's example: a type such as f32[2, 8], or a literal (default: guessed)",
    )
    examples("--inputs", metavar="FILE.py:FUNCTION", help="a function that returns the examples")


_COMMANDS = {
    "run": _add_run,
    "verify": _add_verify,
    "capture": _add_capture,
    "draft": _add_draft,
    "ops": _add_ops,
}


def _parse() -> argparse.Namespace:
    """Options may stand between the files, which argparse's own subcommands do not allow."""
    choice = argparse.ArgumentParser(prog="regraft")
    choice.add_argument("command", choices=_COMMANDS)
    name = choice.parse_args(sys.argv[1:2]).command
    parser = argparse.ArgumentParser(prog=f"regraft {name}", allow_abbrev=False)
    _COMMANDS[name](parser)
    return parser.parse_intermixed_args(sys.argv[2:])


def main() -> int:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly under `| head`, as the command does
    signal.signal(signal.SIGINT, _interrupted)
    arguments = _parse()
    if sys.argv[1] not in ("capture", "draft"):  # which run no kernel
        os.environ.setdefault("TRITON_INTERPRET", "1")  # before PyTorch imports Triton
    try:
        if sys.argv[1] == "verify" and _is_about_onnx(arguments):
            return 0 if _load("_verify.models:verify_models")(arguments) else 1
        if mismatch := torch_mismatch():
            raise Error(mismatch)
        for module in getattr(arguments, "imports", []):
            _load("_cli.user_code:import_operators")(module)
        return 0 if _load(arguments.command)(arguments) else 1
    except Error as error:
        located = ": error: " in str(error)
        print(error if located else f"regraft: error: {error}", file=sys.stderr)
        return 1


def _is_about_onnx(arguments: argparse.Namespace) -> bool:
    names = [*arguments.inputs, *arguments.rules]
    found = _load("_verify.outline:is_about_onnx")(names, dict(arguments.define))
    if found and (
        lacking := [n for n in ("onnx", "onnxruntime") if not importlib.util.find_spec(n)]
    ):
        raise Error(f"this needs the Python package {lacking[0]}, which {sys.executable} lacks")
    if arguments.given and not found:
        raise Error("--inputs is for an ONNX model")
    return bool(found)


def _load(function: str) -> Any:
    """Only now, so that the help and mistakes in the arguments do not wait for PyTorch."""
    return pkgutil.resolve_name(f"regraft.{function}")


def _interrupted(number: int, frame: object) -> None:
    """Cleans up as for any exit, with no traceback."""
    sys.exit(128 + number)


if __name__ == "__main__":
    sys.exit(main())
