"""`regraft ops`: writes a dialect file for the operators that a module registers."""

import argparse
import sys

from regraft._cli.user_code import import_operators
from regraft._compat import private
from regraft._compat.signatures import declaration, find_operator
from regraft._engine import spell
from regraft._support.errors import Error, Unsupported
from regraft._support.files import check_output, write_output


def ops_command(arguments: argparse.Namespace) -> bool:
    check_output(arguments.output, [arguments.module])
    known = set(private.operator_names())
    import_operators(arguments.module)
    names = sorted(set(private.operator_names()) - known)
    lines = []
    for op in filter(None, map(find_operator, names)):
        try:
            lines.append(declaration(op))
        except Unsupported as reason:
            print(f"regraft: warning: {op} is left out: {reason}", file=sys.stderr)
    if not lines:
        raise Error(f"{arguments.module} registers no operator with torch.library")
    heading = (
        f"# The operators of {spell(arguments.module)}, as `regraft ops` declares them.\n"
        "# A rule that makes a node of one gives its type, as in `my.op(x) : type(x)`.\n"
    )
    write_output(arguments.output, "\n".join([heading, *lines, ""]))
    return True
