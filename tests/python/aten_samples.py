"""Calls of ATen's operators, to hold their type rules against.

Random arguments suit most operators. The others get theirs from the programs here, and a backward
operator gets the calls that differentiating those makes.
"""

import contextlib
import functools
import itertools
import random
import sys
import types
import unittest
from collections import defaultdict

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from regraft._compat import private
from regraft._compat.signatures import default_of, operator_name

aten = torch.ops.aten
REJECTIONS = (RuntimeError, IndexError, TypeError, ValueError, AssertionError)
FLOATS = [torch.float32] * 4 + [torch.bfloat16, torch.float16, torch.float64]
DTYPES = [*FLOATS, torch.int64, torch.uint8, torch.int8, torch.bool, torch.complex64]


class Draws:
    """Random arguments that are often valid together."""

    def __init__(self, seed, dtypes=DTYPES):
        self.random = random.Random(seed)
        self.dtype = self.pick(*dtypes)
        self.size = self.pick(2, 3)
        self.rank = self.pick(0, 1, 2, 2, 2, 3, 3, 4)

    def pick(self, *options):
        return self.random.choice(options)

    def maybe(self, value):
        return self.pick(value, value, None)

    def sizes(self, count, options=(1, 2, 2, 3, 3, 4)):
        return self.random.choices(options, k=count)

    def new(self, *shape, dtype=None):
        """Its elements suit any use: probabilities, or else indices."""
        dtype = dtype or self.dtype
        made = torch.rand(shape).to(dtype) if dtype.is_floating_point else torch.zeros(shape)
        return self.laid_out(made.to(dtype))

    def laid_out(self, tensor):
        """A copy with other strides. Kernels heed those of dimensions of size 1 too."""
        order, step = list(range(tensor.dim())), 1
        match self.pick("dense", "dense", "dense", "channels last", "channels last", "any", "gaps"):
            case "channels last":
                order = order[:1] + order[2:] + order[1:2]
            case "any":
                self.random.shuffle(order)
            case "gaps":
                step = 2
        strides = [1] * tensor.dim()
        for d in reversed(order):
            strides[d], step = step, step * max(tensor.shape[d], 1)
            if tensor.shape[d] == 1:
                strides[d] = self.pick(strides[d], strides[d], 1, 1000)
        return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor.detach())

    def tensor(self):
        rank = self.pick(*[self.rank] * 5, 0, 1)
        dtype = self.pick(*[self.dtype] * 3, self.pick(*DTYPES))
        shape = self.sizes(rank, [self.size] * 6 + [1, 4])
        return self.laid_out(torch.ones(shape, dtype=dtype))

    def argument(self, formal):
        pick, kind = self.pick, str(formal.real_type)
        if formal.has_default_value() and pick(0, 1):
            return default_of(formal)
        kind = kind.removeprefix("Optional[")[:-1] if kind.startswith("Optional") else kind
        n, order = self.size, self.random.sample(range(self.rank), self.rank)
        lists = order, [-1], [0], [n, -1], [n, n], [n, n, n], [n, 1, n], [2, -1, n], [1, 0]
        choices = {
            "Tensor": lambda: pick(*[self.tensor()] * 4, *[2, 2.5] * (formal.name == "other")),
            "List[Tensor]": lambda: [self.tensor() for _ in range(pick(1, 2, 2))],
            "number": lambda: pick(2, 0.5, 1),
            "int": lambda: pick(0, 0, 1, 1, 2, -1, -2, 5),
            "float": lambda: 0.5,
            "bool": lambda: pick(False, True) and formal.name != "pin_memory",
            "ScalarType": lambda: pick(*DTYPES),
            "MemoryFormat": lambda: pick(
                torch.contiguous_format, torch.preserve_format, torch.channels_last
            ),
            "List[int]": lambda: pick(*lists),
        }
        if formal.name == "device" and not formal.has_default_value():
            return torch.device("cpu")
        if formal.name == "rounding_mode":
            return pick(None, "floor", "trunc")
        return choices[kind]() if kind in choices else formal.default_value

    def spoilt(self, arguments):
        """With one of them changed a little, which may well make the call invalid."""
        at = self.random.randrange(len(arguments))
        return [*arguments[:at], self._changed(arguments[at]), *arguments[at + 1 :]]

    def _changed(self, argument):
        match argument:
            case torch.Tensor() if self.pick(0, 1) and not argument.is_complex():
                return argument.to(self.pick(*DTYPES))
            case torch.Tensor():
                shape = self.pick(argument.shape[1:], (1, *argument.shape), *[argument.shape] * 3)
                return self.new(*(self.spoilt(shape) if shape else ()), dtype=argument.dtype)
            case bool():
                return not argument
            case int():
                return max(argument + self.pick(-1, 1, 2), min(argument, 0))
            case [_, *_]:
                return self.spoilt(argument)
        return argument


def all_arguments(op, args, kwargs):
    formal = private.schema(op).arguments
    given = dict(zip((p.name for p in formal), args, strict=False)) | kwargs
    arguments = [given.get(p.name, default_of(p)) for p in formal]
    return private.tree_map(lambda a: a.detach() if torch.is_tensor(a) else a, arguments)


class Recording(TorchDispatchMode):
    """Notes the calls that reach a kernel, by their operators' names."""

    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def __torch_dispatch__(self, op, classes, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if torch.Tag.inplace_view not in op.tags:  # its operand is no longer what it was given
            self.calls[operator_name(op)].append(all_arguments(op, args, kwargs or {}))
        return result


def differentiate(results):
    learning = [r for r in private.tree_leaves(results) if getattr(r, "requires_grad", False)]
    torch.autograd.backward(learning, [torch.rand_like(result) for result in learning])


@functools.cache
def program_calls(seeds):
    """The calls that the programs spell, each also spoilt, and those that they lead to."""
    spelt, reached = defaultdict(list), defaultdict(list)
    for program in PROGRAMS:
        for seed in seeds:
            draws = Draws(f"{program.__name__} {seed}", FLOATS)
            torch.manual_seed(seed)
            for op, *args in program(draws):
                op = op if isinstance(op, private.Operator) else op.default
                names = (p.name for p in private.schema(op).arguments)
                named = dict(zip(names, args, strict=False))
                arguments = all_arguments(op, (), named)
                spelt[operator_name(op)].append(arguments)
                if not TRUSTING.intersection(operator_name(op).split(".")):
                    spelt[operator_name(op)].append(draws.spoilt(arguments))
                named = {name: _learning(name, a, draws) for name, a in named.items()}
                with Recording(reached), contextlib.suppress(*REJECTIONS):
                    differentiate(op(**named))
    for name, calls in reached.items():
        if "backward" in name:
            draws = Draws(name)
            relaid = [[_relaid(a, draws) for a in call] for call in calls]
            spelt[name] += [*calls[: 2 * len(seeds)], *relaid[: 2 * len(seeds)]]
    return dict(spelt)


@functools.cache
def pytorchs_calls():
    """Those of PyTorch's own operator tests: whole, and as the kernels of forward and backward."""
    # They import this package only for a base class.
    stand_in = types.SimpleNamespace(TestCase=unittest.TestCase)
    sys.modules.setdefault("expecttest", stand_in)
    from torch.testing._internal.common_methods_invocations import op_db

    calls = defaultdict(list)
    for info, dtype in itertools.product(op_db, (torch.float32, torch.bfloat16, torch.int64)):
        if dtype not in info.supported_dtypes("cpu"):
            continue
        learns = dtype == torch.float32 and info.supports_autograd
        samples = list(itertools.islice(info.sample_inputs("cpu", dtype, learns), 60))
        for sample in samples[:: max(len(samples) // (12 if learns else 3), 1)]:
            # Without autograd, a composite operator reaches the mode before it is decomposed.
            for mode in (torch.inference_mode(), torch.enable_grad()):
                with mode, Recording(calls), contextlib.suppress(*REJECTIONS):
                    results = info(sample.input, *sample.args, **sample.kwargs)
                    if torch.is_grad_enabled():
                        differentiate(results)
    return dict(calls)


def _learning(name, argument, draws):
    learns = torch.is_tensor(argument) and argument.is_floating_point() and "running" not in name
    return argument.detach().requires_grad_(draws.pick(*[True] * 5, False)) if learns else argument


def _relaid(argument, draws):
    return draws.laid_out(argument) if torch.is_tensor(argument) and draws.pick(0, 1) else argument


# Given the wrong sizes, these kernels read or write beyond their operands.
TRUSTING = {
    *("native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_functional"),
    *("_native_batch_norm_legit_no_training", "_scaled_dot_product_flash_attention_for_cpu"),
    *("_grouped_mm", "_unsafe_index", "_unsafe_index_put", "_weight_norm_interface"),
}
PROGRAMS = []


def program(function):
    """It yields calls, each as an operator and its first arguments."""
    PROGRAMS.append(function)
    return function


@program
def convolutions(d):
    for count in (1, 2, 3):
        groups, inner, outer = d.pick(1, 1, 2), *d.sizes(2)
        kernel, image = d.sizes(count, (1, 2, 3, 3)), d.sizes(count, (1, 5, 5, 6, 6, 7))
        x = d.new(*d.sizes(d.pick(1, 1, 1, 1, 0)), groups * inner, *image)
        weight, back = d.new(groups * outer, inner, *kernel), d.new(groups * inner, outer, *kernel)
        bias, length = d.maybe(d.new(groups * outer)), d.pick(count, count, 1)
        stride, dilation = d.sizes(length, (1, 1, 2)), d.sizes(length, (1, 1, 1, 2))
        padding, extra = d.sizes(length, (0, 1)), [d.pick(0, n - 1) for n in stride]
        plain, transposed = getattr(aten, f"conv{count}d"), getattr(aten, f"conv_transpose{count}d")
        yield plain, x, weight, bias, stride, padding, dilation, groups
        yield plain.padding, x, weight, bias, [1], d.pick("same", "valid"), dilation, groups
        transposed = transposed if count == 1 else transposed.input
        yield transposed, x, back, bias, stride, padding, extra, groups, dilation
        yield aten.convolution, x, weight, bias, stride, padding, dilation, False, [0], groups
        yield aten.convolution, x, back, bias, stride, padding, dilation, True, extra, groups


@program
def pooling(d):
    for count in (1, 2, 3):
        x = d.new(*d.sizes(d.pick(2, 2, 2, 1)), *d.sizes(count, (1, 4, 4, 5, 5, 6, 7)))
        kernel, size = d.sizes(count, (1, 2, 2, 3)), d.sizes(count)
        stride, padding = d.pick([], d.sizes(count, (1, 2, 3))), [d.pick(0, k // 2) for k in kernel]
        # A window that lies wholly in the padding crashes the backward kernel.
        dilation, rounds_up = [1 if p else d.pick(1, 1, 2) for p in padding], d.pick(False, True)
        for suffix in ["", "_with_indices"][: min(count, 2)]:
            op = getattr(aten, f"max_pool{count}d{suffix}")
            yield op, x, kernel, stride, padding, dilation, rounds_up
        yield getattr(aten, f"avg_pool{count}d"), x, kernel, stride, padding, rounds_up
        for prefix in ["", "_"][: min(count, 2)]:
            yield getattr(aten, f"{prefix}adaptive_avg_pool{count}d"), x, size
    yield aten.adaptive_max_pool2d, d.new(*d.sizes(d.pick(3, 4))), d.sizes(2)


@program
def upsampling(d):
    line, image = d.new(*d.sizes(3)), d.new(*d.sizes(4))
    size, factors = d.pick((d.sizes(2), None), (None, d.sizes(2, (1.0, 2.0, 2.0, 1.5))))
    yield aten.upsample_nearest1d, line, d.sizes(1)
    yield aten.upsample_linear1d, line, d.sizes(1), False
    yield aten.upsample_nearest2d, image, d.sizes(2)
    yield aten.upsample_nearest2d.vec, image, size, factors
    for op in (aten.upsample_bilinear2d, aten.upsample_bicubic2d):
        yield op, image, d.sizes(2), False
        yield op.vec, image, size, False, factors


@program
def normalisations(d):
    x = d.new(*d.sizes(d.pick(2, 3, 4, 4, 4, 5)))
    row, wide = list(x.shape[-d.pick(1, 1, 2) :]), d.pick(d.dtype, d.dtype, torch.float32)
    weight, bias = (d.maybe(d.new(*row, dtype=wide)) for _ in range(2))
    yield aten.layer_norm, x, row, weight, bias
    yield aten.native_layer_norm, x, row, weight, bias, 1e-5
    yield aten.rms_norm, x, row, weight
    for op in (aten.softmax.int, aten.log_softmax.int):
        yield op, x, d.pick(0, 1, -1)

    weight, bias, mean, variance = (d.new(x.shape[1], dtype=wide) for _ in range(4))
    affine, groups, training = (x, d.maybe(weight), d.maybe(bias)), d.pick(1, 2), d.pick(0, 1) == 1
    yield aten.group_norm, x, groups, *affine[1:]
    yield aten.native_group_norm, *affine, *x.shape[:2], x[0, 0].numel(), 1, 1e-5
    running = d.pick((mean, variance), (None, None)) if training else (mean, variance)
    yield aten.batch_norm, *affine, *running, training, 0.1, 1e-5, True
    yield aten.instance_norm, *affine, *running, training, 0.1, 1e-5, True
    yield aten.native_batch_norm, *affine, *running, training, 0.1, 1e-5
    yield aten._native_batch_norm_legit, *affine, mean, variance, training, 0.1, 1e-5
    yield aten._native_batch_norm_legit_functional, *affine, mean, variance, training, 0.1, 1e-5
    yield aten._native_batch_norm_legit.no_stats, *affine, True, 0.1, 1e-5
    yield aten._native_batch_norm_legit_no_training, *affine, mean, variance, 0.1, 1e-5


@program
def attention(d):
    batch, heads, queries, keys, width = *d.sizes(4), d.pick(4, 8)
    share, causal = d.pick(1, 1, 2), d.pick(False, True)

    def operand(heads, tokens, width):
        by_tokens = torch.rand(batch, tokens, heads, 2 * width).to(d.dtype).transpose(1, 2)
        part = by_tokens[..., :width]
        return d.pick(part, part.clone(), part.contiguous(), d.laid_out(part))

    q, k, v = operand(share * heads, queries, width), *(operand(heads, keys, width) for _ in "kv")
    mask = None if causal else d.maybe(d.new(queries, keys))
    yield aten._scaled_dot_product_flash_attention_for_cpu, q, k, v, 0.0, causal, mask
    v = d.pick(v, v, operand(heads, keys, 2))
    yield aten.scaled_dot_product_attention, q, k, v, mask, 0.0, causal, None, share > 1


@program
def products(d):
    batch, (rows, inner, columns) = d.sizes(d.pick(0, 1, 2)), d.sizes(3)
    x = d.new(*d.pick([*batch, rows], [*batch, rows], []), inner)
    yield aten.linear, x, d.new(columns, inner), d.maybe(d.new(columns))
    yield aten.matmul, x, d.new(*d.pick([inner], [inner, columns], [*batch, inner, columns]))
    yield aten.matmul, d.new(rows, inner), d.new(*batch, inner, columns)
    yield aten.mv, d.new(rows, inner), d.new(inner)
    yield aten.dot, d.new(inner), d.new(inner)
    yield aten.baddbmm, d.new(columns), d.new(2, rows, inner), d.new(2, inner, columns)
    a, b = (d.new(*d.pick([], [2]), 8, 8, dtype=torch.bfloat16) for _ in "ab")
    ends = None if a.dim() == b.dim() == 3 else torch.tensor([4, 8], dtype=torch.int32)
    yield aten._grouped_mm, a, b, ends


@program
def particular_kernels(d):
    volume, long = d.new(*d.sizes(2), 4, 4, 4), torch.int64
    yield aten._weight_norm_interface, d.new(3, 4).contiguous(), d.new(3, 1).contiguous(), 0
    yield aten._pdist_forward, d.new(3, 4).contiguous()
    yield aten.adaptive_max_pool3d, volume, [2, 2, 2]
    yield aten.embedding_bag, d.new(3, 4), d.new(4, dtype=long), torch.tensor([0, 2])


@program
def joins(d):
    shape = d.sizes(d.pick(1, 2, 3, 3, 4, 4, 4, 5))
    dim, like = d.random.randrange(len(shape)), d.new(*shape)
    parts = [d.pick(like, like, d.new(*shape)) for _ in range(d.pick(1, 2, 3))]
    yield aten.stack, parts, d.pick(dim, dim + 1)
    for op in (aten.cat, aten.concat):
        yield op, d.pick(parts, parts, [torch.empty(0), like]), dim
    first = d.random.randint(0, shape[dim])
    for op in (aten.split_with_sizes, aten.unsafe_split_with_sizes, aten.split.sizes):
        yield op, like, [first, shape[dim] - first], dim


@program
def losses(d):
    reduction, classes = d.pick(0, 1, 2), d.pick(2, 3)
    weight = d.maybe(d.new(classes))

    def picking(*positions):
        scores = d.new(*positions[:1], classes, *positions[1:])
        return scores, d.new(*positions, dtype=torch.int64), weight, reduction, -100

    for op in (aten.nll_loss, aten.nll_loss_forward):
        yield op, *picking(*d.sizes(d.pick(0, 1, 1)))
    for op in (aten.nll_loss2d, aten.nll_loss2d_forward):
        yield op, *picking(*d.sizes(3))
    scores, target, *rest = picking(*d.sizes(d.pick(0, 1, 1, 2, 3, 4)))
    yield aten.nll_loss_nd, scores, target, *rest
    yield aten.cross_entropy_loss, scores, target, *rest, d.pick(0.0, 0.1)
    target = d.new(*scores.shape)
    yield aten.cross_entropy_loss, scores, target, *rest, d.pick(0.0, 0.1)
    for op in (aten.mse_loss, aten.l1_loss, aten.smooth_l1_loss, aten.huber_loss):
        yield op, scores, target, reduction
    yield aten.binary_cross_entropy, scores, target, None, reduction
    yield aten.binary_cross_entropy_with_logits, scores, target, None, None, reduction


@program
def indexing(d):
    shape = d.sizes(d.pick(1, 2, 3, 4))
    x, dim, long = d.new(*shape), d.random.randrange(len(shape)), torch.int64
    yield aten.embedding, d.new(*d.sizes(2)), d.new(*d.sizes(d.pick(0, 1, 2)), dtype=long)
    index = d.new(*(d.random.randint(1, n) for n in shape), dtype=long)
    yield aten.gather, x, dim, index
    for op in (aten.scatter.src, aten.scatter_add):
        yield op, x, dim, index, d.new(*shape)
    yield aten.scatter.value, x, dim, index, 1
    yield aten.scatter_reduce.two, x, dim, index, d.new(*shape), "sum"
    yield aten.index_select, x, dim, d.new(*d.sizes(d.pick(0, 1, 1)), dtype=long)
    for op in (aten.index_add, aten.index_copy):
        yield op, x, dim, d.new(1, dtype=long), d.new(*shape[:dim], 1, *shape[dim + 1 :])
    sizes = d.sizes(d.pick(0, 1, 1, 2))
    indices = [d.maybe(d.new(*sizes, dtype=long)) for _ in shape[:dim]] + [
        d.new(*sizes, dtype=long)
    ]
    for op in (aten.index.Tensor, aten._unsafe_index.Tensor):
        yield op, x, indices
    for op in (aten.index_put, aten._unsafe_index_put, aten.index_put_):
        yield op, x, indices, d.new()
    yield aten.select.int, x, dim, 0
    yield aten.slice.Tensor, x, dim, 1
    yield aten.select_scatter, x, d.new(*shape[:dim], *shape[dim + 1 :]), dim, 0
    yield aten.slice_scatter, x, d.new(*shape[:dim], 1, *shape[dim + 1 :]), dim, 0, 1
    yield aten.one_hot, index, 3


@program
def padding(d):
    x = d.new(*d.sizes(d.pick(1, 2, 3, 4, 4)))
    margins = d.sizes(2 * d.pick(1, x.dim()), (0, 0, 1, 2, -1))
    yield aten.constant_pad_nd, x, margins
    yield aten.pad, x, margins, d.pick("constant", "constant", "reflect", "replicate", "circular")
    for count in (1, 2):
        x = d.new(*d.sizes(d.pick(1, 2, 2)), *d.sizes(count, (2, 3)))
        for kind in ("reflection", "replication"):
            yield getattr(aten, f"{kind}_pad{count}d"), x, d.sizes(2 * count, (0, 1))


@program
def reshaping(d):
    shape = d.sizes(d.pick(1, 2, 3, 4))
    x, dim = d.new(*shape), d.random.randrange(len(shape))
    yield aten.unflatten.int, x, dim, d.pick([1, -1], [shape[dim], 1], [2, -1])
    yield aten.reshape, x, d.pick([-1], [shape[0], -1], [-1, shape[-1]])
    yield aten.reshape_as, x, d.new(*reversed(shape))
    yield aten.narrow, x, dim, d.pick(0, -1), 1
    yield aten.unfold, x, dim, *d.sizes(2, (1, 2))
    yield aten.diff, x, 1, dim, d.maybe(x), d.maybe(d.new(*shape))
    yield aten.roll, x, [1], d.pick([], [dim])
    yield aten.glu, d.new(*shape, 4)
    yield aten.outer, d.new(2), d.new(3)
    yield aten.view_as_real, d.laid_out(torch.zeros(shape, dtype=torch.complex64))
    yield aten.empty_strided, shape, list(x.stride())
    yield aten.new_empty_strided, x, shape, list(x.stride())


@program
def activations(d):
    shape = d.sizes(d.pick(0, 1, 2, 3, 4))
    x, mask = d.new(*shape), d.new(*shape[d.pick(0, 1) :], dtype=torch.bool)
    for op in (aten.gelu, aten.silu, aten.relu, aten.tanh, aten.sigmoid):
        yield op, x
    for op in (aten.hardtanh, aten.leaky_relu, aten.hardswish, aten.hardsigmoid):
        yield op, x
    for op in (aten.elu, aten.softplus, aten.mish):
        yield op, x
    yield aten.native_dropout, x, 0.5, True
    yield aten.where.self, mask, x, d.new(*shape)
    yield aten.where.ScalarSelf, mask, 2, x
    yield aten.where.ScalarOther, mask, x, 0.5
    yield aten.where.Scalar, mask, 1, d.pick(0, 0.5)
    yield aten.masked_fill.Scalar, x, mask, 1
    yield aten.masked_fill_.Scalar, x, mask, 1
    yield aten.masked_fill.Tensor, x, mask, d.new()
