"""PyTorch's private interfaces, except those in aot.py, fakes.py, hollow.py and symbols.py, and
Dynamo's in _tracing. A caller writes `private.NAME`, which marks the place for an upgrade.

tests/python/test_private.py checks what is assumed of them.
"""

from torch._dynamo.exc import RestartAnalysis as RestartAnalysis
from torch._dynamo.exc import SkipFrame as SkipFrame
from torch._inductor.custom_graph_pass import CustomGraphPass as CustomGraphPass
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.fx.experimental.symbolic_shapes import statically_known_true as statically_known_true
from torch.utils._python_dispatch import (
    is_traceable_wrapper_subclass as is_traceable_wrapper_subclass,
)
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map

# ruff: noqa: F403
from regraft._compat.private.autograd import *
from regraft._compat.private.dtensors import *
from regraft._compat.private.fake_tensors import *
from regraft._compat.private.frames import *
from regraft._compat.private.graphs import *
from regraft._compat.private.modules import *
from regraft._compat.private.operators import *
from regraft._compat.private.optimizers import *
from regraft._compat.private.process_groups import *
from regraft._compat.private.tensors import *
