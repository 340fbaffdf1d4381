"""Traces a context variable that a function sets and then resets, as no change at all.

Transformers' attention modules do so through the package `kernels`. While that is traced it writes
a global, which no checkpoint may do, and after which no block repeats another.
"""

from typing import Any

from torch._dynamo import config
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable

from regraft._tracing.overrides import instead_of, traced_call

_PACKAGE, _CLASS = "kernels.", "CompileableContextVar"


@instead_of(InstructionTranslatorBase, "inline_user_function_return")
def _inline(theirs: Any, tx: Any, function: Any, args: Any, *rest: Any, **named: Any) -> Any:
    """Only in an inlined function, inside which the graph cannot break."""
    owner, _, method = function.get_code().co_qualname.partition(".")
    is_scoped = owner == _CLASS and function.get_globals()["__name__"].startswith(_PACKAGE)
    if is_scoped and traced_call(tx) and not config.nested_graph_breaks:
        scopes = vars(tx.output).setdefault("regraft_scopes", {}).setdefault(args[0].value, [])
        if method == "set" and tx is not tx.output.root_tx:
            scopes.append(args[1])
            return ConstantVariable.create(None)
        if method == "get" and scopes:
            return scopes[-1]
        if method == "reset" and scopes:
            scopes.pop()
            return ConstantVariable.create(None)
    return theirs(tx, function, args, *rest, **named)
