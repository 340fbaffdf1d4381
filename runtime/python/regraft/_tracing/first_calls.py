"""Does at once what transformers leaves to a model's first call, where Dynamo cannot trace it.

That is adding the hooks which collect hidden states, attention weights and the routers' logits.
"""

from typing import Any

from torch import nn
from torch._dynamo.variables import UserFunctionVariable

from regraft._tracing.overrides import instead_of, traced_call
from regraft._tracing.restarts import restart

_SETUP = "transformers.utils.output_capturing", "maybe_install_capturing_hooks"


@instead_of(UserFunctionVariable, "call_function")
def _call_function(theirs: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    name = function.fn.__module__, function.fn.__name__
    if name == _SETUP and traced_call(tx) and isinstance(model := args[0].value, nn.Module):
        before = set(vars(model))
        function.fn(model)
        if vars(model).keys() != before:
            restart()
    return theirs(function, tx, args, kwargs)
