"""The kernels against a reference in float64, on the CPU and on a GPU if there is one."""

import pytest
import torch
from torch.nn import functional

import regraft._compat.kernels  # noqa: F401 (it registers the operators)
from references import REFERENCES

ops = torch.ops.regraft
TOLERANCES = {torch.float32: 3e-6, torch.bfloat16: 8e-3, torch.float16: 1e-3}
on_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PLACES = [
    *(pytest.param(("cpu", d), id=f"cpu-{d}") for d in (torch.float32, torch.bfloat16)),
    *(pytest.param(("cuda", d), id=f"cuda-{d}", marks=on_gpu) for d in TOLERANCES),
]
LAYOUTS = {
    "dense": lambda x: x,
    "spaced rows": lambda x: torch.cat([x, x], -1)[..., x.shape[-1] :],
    "misaligned": lambda x: torch.cat([x[..., :1], x], -1)[..., 1:] if x.numel() else x,
    "stepped": lambda x: torch.stack([x, x], -1)[..., 0],
    "swapped": lambda x: x.transpose(0, -2).contiguous().transpose(0, -2) if x.ndim > 1 else x,
    "repeated": lambda x: x[:1].expand_as(x),
}


@pytest.fixture(params=PLACES)
def draw(request):
    device, dtype = request.param
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield lambda *shape: torch.randn(shape).to(device, dtype)
    torch.set_num_threads(threads)


def assert_near(actual, expected, dtype):
    """Within one rounding of the largest element."""
    scale = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(
        actual.double(), expected, rtol=0, atol=TOLERANCES[dtype] * scale + 1e-7, equal_nan=True
    )


def check(name, *arguments):
    for lay_out in LAYOUTS.values():
        given = [lay_out(a) if torch.is_tensor(a) else a for a in arguments]
        floats = [a for a in given if torch.is_tensor(a) and a.is_floating_point()]
        ours = {id(a): a.detach().requires_grad_() for a in floats}
        theirs = {id(a): a.double().requires_grad_() for a in floats}
        actual = getattr(ops, name)(*(ours.get(id(a), a) for a in given))
        actual = actual[0] if name == "cross_entropy" else actual
        expected = REFERENCES[name](*(theirs.get(id(a), a) for a in given))
        assert_near(actual, expected, actual.dtype)
        tangent = lay_out(torch.randn_like(actual))
        gradients = torch.autograd.grad(actual, list(ours.values()), tangent)
        wanted = torch.autograd.grad(expected, list(theirs.values()), tangent.double())
        for pair in zip(gradients, wanted, strict=True):
            assert_near(*pair, floats[0].dtype)


SHAPES = [(7,), (3, 2), (2, 5, 67), (70, 2051), (37, 64), (5, 8192), (0, 4), (3, 0)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_rms_norm(draw, shape):
    check("rms_norm", draw(*shape), draw(shape[-1]), 0.1)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_swiglu(draw, shape):
    check("swiglu", draw(*shape) * 8, draw(*shape))


@pytest.mark.parametrize(
    "shape", [(6,), (3, 5, 2), (2, 3, 5, 70), (2, 3, 7, 128), (2, 0, 3, 4), (2, 3, 0)], ids=str
)
def test_rotary(draw, shape):
    angles = [1 if d == len(shape) - 3 else size for d, size in enumerate(shape)]
    check("rotary", draw(*shape), draw(*angles), draw(*shape))
    check("rotary", draw(*shape), draw(*angles).float(), draw(*shape).float())


@pytest.mark.parametrize("shape", [(5, 1), (9, 67), (9, 256), (40, 8001), (0, 4)], ids=str)
def test_cross_entropy(draw, shape):
    logits = draw(*shape) * 4 + 1000 * (shape[1] == 67)
    targets = torch.randint(shape[1], shape[:1], device=logits.device)
    targets[1::3] = -100
    check("cross_entropy", logits, targets, -100)


def test_numbers_that_are_not_finite_follow_pytorch(draw):
    edges = torch.tensor([0, -0.0, 1e-30, 90, -90, 6e4, -6e4, torch.inf, -torch.inf, torch.nan])
    gate = edges.to(draw())
    torch.testing.assert_close(
        ops.swiglu(gate, gate * 0 + 1), functional.silu(gate) * (gate * 0 + 1), equal_nan=True
    )
    logits = draw(len(edges), 3)
    logits[:, 1] = gate
    targets = torch.zeros(len(edges), dtype=torch.int64, device=gate.device)
    expected = REFERENCES["cross_entropy"](logits.float(), targets, -100)
    torch.testing.assert_close(
        ops.cross_entropy(logits, targets, -100)[0], expected, equal_nan=True
    )


@pytest.mark.parametrize("packed", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_a_bucket_is_packed_and_unpacked(draw, packed):
    tensors = [draw(7, 5), draw(33, 2).t(), draw(0, 4), draw(), draw(4, 2050)]
    tensors += [draw(size) for size in range(70)]  # more than one launch takes
    rows = [torch.atleast_1d(x) for x in tensors]
    padded = [torch.cat([x, x.new_zeros(-len(x) % 3, *x.shape[1:])]) for x in rows]
    expected = torch.cat([x.reshape(3, x.numel() // 3) for x in padded], 1)
    buffer = ops.pack(tensors, 3, packed, 0.25)
    assert torch.equal(buffer, (expected.float() * 0.25).to(packed))
    for back, original in zip(ops.unpack(buffer, tensors, 4), tensors, strict=True):
        assert torch.equal(back, ((original.float() * 0.25).to(packed).float() * 4).to(original))


def test_the_fakes_and_the_gradients_are_registered_right(draw):
    def learned(*shape):
        return draw(*shape).requires_grad_()

    x = draw(2, 5, 3, 4).transpose(1, 2).requires_grad_()
    targets = torch.ones(5, dtype=torch.int64, device=x.device)
    for op, arguments in [
        (ops.rms_norm, (x, learned(4), 1e-6)),
        (ops.rms_norm, (x, draw(4), 1e-6)),
        (ops.swiglu, (x, learned(2, 3, 5, 4))),
        (ops.rotary, (x, draw(5, 4), draw(5, 4))),
        (ops.cross_entropy, (learned(5, 3), targets, -100)),
        (ops.pack, ([draw(5, 3), draw()], 2, torch.bfloat16)),
        (ops.unpack, (draw(2, 10), [draw(5, 3), draw()])),
    ]:
        torch.library.opcheck(op.default, arguments)


def test_wrong_arguments_are_errors():
    x, targets = torch.ones(2, 4), torch.tensor([0, 4])
    for call, message in [
        (lambda: ops.rms_norm(x, x[:, 0], 0.1), r"weight needs the shape \[4\], not \[2\]"),
        (lambda: ops.swiglu(x, x.bfloat16()), "one dtype and one device"),
        (lambda: ops.swiglu(x.double(), x.double()), "no kernel for double"),
        (lambda: ops.rotary(*[x[:, :3]] * 3), "the last is even"),
        (lambda: ops.rotary(x, x, x.repeat(2, 1)), "expanded size"),
        (lambda: ops.cross_entropy(x, targets, -100), "target 4 is out of bounds for 4"),
        (lambda: ops.unpack(x, [x, x]), "needs the shape"),
    ]:
        with pytest.raises((RuntimeError, IndexError), match=message):
            call()


@on_gpu
def test_indices_have_64_bits():
    gate = torch.ones(2**19 + 1, 2**12, device="cuda", dtype=torch.bfloat16)
    gate[-1] = 2
    assert torch.equal(ops.swiglu(gate, gate)[-2:], ops.swiglu(gate[-2:], gate[-2:]))


def test_derivatives_that_are_not_there_are_errors():
    x = torch.ones(2, 4, requires_grad=True)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(lambda a: ops.swiglu(a, a), (x,), (x,))
    (gradient,) = torch.autograd.grad(ops.swiglu(x, x).sum(), x, create_graph=True)
    for result in (gradient, ops.pack([x], 1, x.dtype)):
        with pytest.raises(RuntimeError, match="is not implemented"):
            result.sum().backward()


@pytest.mark.parametrize("ends", [[2, 2, 7], [0, 3, 5], [0, 0, 0]], ids=str)
def test_grouped_products(ends):
    """A group may be empty, and rows may be in none."""
    x, weights = (torch.randn(s, dtype=torch.float64).requires_grad_() for s in ((7, 3), (3, 3, 4)))
    groups = torch.bucketize(torch.arange(7), torch.tensor(ends), right=True)
    each = torch.cat([weights, torch.zeros(1, 3, 4)])[groups]
    given = x, weights, torch.tensor(ends, dtype=torch.int32)
    torch.testing.assert_close(ops.grouped_mm(*given), torch.einsum("ri,rio->ro", x, each))
    assert torch.autograd.gradcheck(ops.grouped_mm, given)


@pytest.mark.parametrize("length", [1, 5])
def test_linear_scan(length):
    a, b = torch.randn(2, 3, length, 2, dtype=torch.float64).requires_grad_()
    states = [b[:, 0]]
    for i in range(1, length):
        states.append(a[:, i] * states[-1] + b[:, i])
    torch.testing.assert_close(ops.linear_scan(a, b, 1), torch.stack(states, 1))
    assert torch.autograd.gradcheck(ops.linear_scan, (a, b, -2))
