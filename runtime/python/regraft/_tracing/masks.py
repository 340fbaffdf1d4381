"""Gives a model no attention mask where it would get none uncompiled, if it could tell.

Transformers leaves out a mask that `is_causal` can stand for, but never while it is traced. So one
graph serves batches with and without padding. That is right only if the mask goes to attention
alone. If the model computes with it, the frame is traced again, with the uncompiled answers.
"""

import operator
from typing import Any

import torch
from torch._dynamo.variables import ConstantVariable, TensorVariable, UserFunctionVariable
from torch.fx import GraphModule, Node

from regraft._compat import private
from regraft._fx.blocks import twin
from regraft._fx.nodes import bodies, example, placeholders
from regraft._tracing.overrides import instead_of, traced_call
from regraft._tracing.restarts import findings, restart

_MASKING = "transformers.masking_utils"
_OPTIONAL, _AS_UNCOMPILED = "regraft_optional_mask", "the model computes with its mask"
_SAME_MASK = (operator.getitem, "to", "contiguous", "expand")


@instead_of(UserFunctionVariable, "call_function")
def _call_function(theirs: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    name = function.fn.__name__
    if name not in ("is_tracing", "sdpa_mask") or not traced_call(tx):
        return theirs(function, tx, args, kwargs)
    is_exact = _AS_UNCOMPILED in findings() or _is_masking(tx.output.root_tx)
    if name == "is_tracing" and _is_masking(tx) and is_exact:
        return ConstantVariable.create(False)
    result = theirs(function, tx, args, kwargs)
    is_optional = function.fn.__module__ == _MASKING and tx.f_code.co_name != "eager_mask"
    if is_optional and not is_exact and type(result) is TensorVariable:
        result.proxy.node.meta[_OPTIONAL] = True
    return result


def _is_masking(tx: Any) -> bool:
    return bool(tx.f_globals.get("__name__") == _MASKING)


def check_masks(graph: GraphModule) -> None:
    nodes = (node for body in bodies(graph) for node in body.graph.nodes)
    if not all(_only_masks(node) for node in nodes if _OPTIONAL in node.meta):
        restart(_AS_UNCOMPILED)


def _only_masks(mask: Node) -> bool:
    return all(_takes_as_mask(user, mask) for user in mask.users)


def _takes_as_mask(user: Node, mask: Node) -> bool:
    if user.target in (twin, torch.nn.functional.scaled_dot_product_attention, "size"):
        return True
    if user.target in _SAME_MASK:
        return user.args[0] is mask and example(user).dtype == torch.bool and _only_masks(user)
    if isinstance(user.target, private.HigherOrderOperator):  # as a checkpoint is
        first, *given = user.args
        body = getattr(user.graph.owning_module, str(getattr(first, "target", "")), None)
        if isinstance(body, GraphModule) and len(inner := placeholders(body)) == len(given):
            return all(_only_masks(own) for own, x in zip(inner, given, strict=True) if x is mask)
    return False
