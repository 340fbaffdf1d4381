"""Writes the signatures of the ATen dialect from the installed PyTorch, to the file given."""

import sys
from pathlib import Path

import torch

from regraft._compat import private
from regraft._compat.signatures import declare_by_name, find_operator
from regraft._support.files import write_atomically


def aten_dialect() -> str:
    lines = [
        f"# Generated from PyTorch {torch.__version__.split('+')[0]}. Do not edit, but run:",
        "#   ./dev run python -m regraft._cli.generate_aten rules/dialects/aten/signatures.ops",
        "# Left out: operators with `out=` arguments, and those on storages, streams or classes.",
        "",
        'use "../core.ops"',
        "",
    ]
    names = sorted(name for name in private.operator_names() if name.startswith("aten."))
    for name in [*names, "prims.convert_element_type"]:
        op = find_operator(name)
        if op and not any(argument.is_out for argument in private.schema(op).arguments):
            lines += filter(None, [declare_by_name(name)])
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    write_atomically(Path(sys.argv[1]), aten_dialect().encode())
