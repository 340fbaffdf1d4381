"""Makes a number that forward counts on a module symbolic from the first trace."""

import inspect
import re
from typing import Any

from torch import nn
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables import ConstantVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch.fx.experimental.symbolic_shapes import DimDynamic

from regraft._tracing.overrides import instead_of, traced_call
from regraft._tracing.restarts import findings, restart


@instead_of(SideEffects, "store_attr")
def _note_count(
    theirs: Any, effects: Any, owner: Any, name: str, value: Any, *others: Any, **named: Any
) -> Any:
    module = vars(owner).get("value") if owner.source is not None else None
    if isinstance(module, nn.Module) and isinstance(value, ConstantVariable):
        before = inspect.getattr_static(module, name, None)
        counts = type(before) is type(value.value) is int and before != value.value
        is_own = traced_call(effects.output_graph_weakref().root_tx) is not None
        if counts and is_own and ("counter", name) not in findings():
            restart(("counter", name))
    return theirs(effects, owner, name, value, *others, **named)


@instead_of(VariableBuilder, "wrap_literal")
def _read_count(theirs: Any, builder: Any, value: object) -> Any:
    if type(value) is int and traced_call(builder.tx) and findings():
        attribute = re.findall(r"\w+", builder.source.name)[-1]
        if ("counter", attribute) in findings():
            return builder.wrap_symint(value, dynamism=DimDynamic.DYNAMIC)
    return theirs(builder, value)
