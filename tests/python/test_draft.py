"""`regraft draft`."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import models
import regraft
from conftest import slow
from regraft._api import capture_stage
from regraft._compat import private


def swish(x):
    return x * torch.sigmoid(x)


def silu(x):
    return F.silu(x)


def spelt_norm(x, weight, eps=1e-6):
    wide = x.to(torch.float32)
    wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    return weight * wide.to(x.dtype)


def fused_norm(x, weight, eps):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def spelt_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def fused_gelu(x):
    return F.gelu(x, approximate="tanh")


def attend(q, k, v):
    return torch.softmax(q @ k.transpose(-2, -1) / math.sqrt(q.size(-1)), -1) @ v


def attend_fused(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


def project(x, wq, wk, wv):
    return F.linear(x, wq), F.linear(x, wk), F.linear(x, wv)


def project_once(x, wq, wk, wv):
    return F.linear(x, torch.cat([wq, wk, wv])).split([w.shape[0] for w in (wq, wk, wv)], -1)


def split_heads(x, heads: int):
    batch, tokens, width = x.shape
    return x.view(batch, tokens, heads, width // heads).transpose(1, 2)


def add_and_norm(x, residual, weight):
    total = x + residual
    return F.layer_norm(total, weight.shape, weight), total


def add_and_norm_apart(x, residual, weight):
    total = residual + x
    return F.layer_norm(total, weight.shape) * weight, total


def biased(x, w, bias):
    return F.linear(x, w) + bias


def tensors(*shapes):
    return [randn(shape) for shape in shapes]


# The two functions, the examples, and other arguments for a model that holds the pattern.
CASES = {
    "swish": (swish, silu, None, tensors([2, 3, 5])),
    "gelu": (spelt_gelu, fused_gelu, None, tensors([7])),
    "bias": (
        biased,
        lambda x, w, bias: F.linear(x, w, bias),
        tensors([1, 5, 8], [6, 8], [6]),
        tensors([4, 3, 7], [2, 7], [2]),
    ),
    "heads": (
        split_heads,
        lambda x, heads: x.unflatten(-1, (heads, -1)).permute(0, 2, 1, 3),
        tensors([2, 5, 8]),
        [randn(3, 7, 12), 3],
    ),
    "mean": (lambda x: x.sum(-1) / x.shape[-1], lambda x: x.mean(-1), None, tensors([2, 3, 5])),
    "dim": (
        lambda x, dim=-1: x.softmax(dim).log(),
        lambda x, dim: x.log_softmax(dim),
        None,
        [randn(3, 4, 5), 1],
    ),
    "blend": (
        lambda x, y, t=0.3: x * (1 - t) + y * t,
        lambda x, y, t: x.lerp(y, t),
        None,
        [*tensors([4], [4]), 0.9],
    ),
    "solved": (lambda x, t=0.3: x * (1 - t), lambda x, t: x - x * t, None, [randn(4), 0.9]),
    "both": (lambda x: x.max(1), lambda x: (x.amax(1), x.argmax(1)), None, tensors([3, 4, 5])),
    "zeros": (
        lambda x: x.maximum(torch.zeros(x.shape, dtype=x.dtype, device=x.device)),
        lambda x: x.relu(),
        None,
        [randn(3).double()],
    ),
    "tail": (lambda x: x[:, 1:].exp(), lambda x: x.exp()[:, 1:].clone(), None, tensors([3, 4])),
    "constant": (lambda x: x + x, lambda x: x * torch.tensor(2.0), None, tensors([3])),
    "residual": (add_and_norm, add_and_norm_apart, None, tensors([2, 3, 5], [2, 3, 5], [5])),
    "attention": (
        attend,
        attend_fused,
        tensors(*[[2, 3, 5, 4]] * 3),
        tensors([3, 2, 6, 8], [3, 2, 7, 8], [3, 2, 7, 8]),
    ),
    "packing": (
        project,
        project_once,
        tensors([2, 5, 8], [8, 8], [4, 8], [4, 8]),
        tensors([3, 2, 6], [5, 6], [4, 6], [3, 6]),
    ),
    "conv": (
        lambda x, w, b, stride=2: F.conv2d(x, w, None, stride) + b.view(1, -1, 1, 1),
        lambda x, w, b, stride: F.conv2d(x, w, b, stride),
        tensors([1, 3, 8, 8], [4, 3, 3, 3], [4]),
        [*tensors([2, 2, 9, 9], [3, 2, 2, 2], [3]), 3],
    ),
}
QUICK = {
    "forward": {"heads", "mean", "dim", "solved", "both", "zeros", "residual", "packing"},
    "step": {"bias"},
}


class Holder(torch.nn.Module):
    def __init__(self, function, settings):
        super().__init__()
        self.function, self.settings = function, settings

    def forward(self, *inputs):
        results = self.function(*inputs, *self.settings)
        results = results if isinstance(results, tuple) else [results]
        return [result.clone(memory_format=torch.contiguous_format) for result in results]


def firings(text, graph):
    rules = regraft.RuleSet(["drafted"], texts={"drafted": text})
    assert rules.warnings == ()
    rewritten = rules.rewrite(rules.parse(graph))
    return sum(rewritten.fired.values()), rewritten


@pytest.mark.parametrize(
    ("case", "stage"),
    [(c, s) if c in quick else slow(c, s) for s, quick in QUICK.items() for c in CASES],
)
def test_a_draft_is_formatted_and_right_and_fires(case, stage, command, forked, tmp_path):
    pattern, replacement, examples, others = CASES[case]
    text = regraft.draft(pattern, replacement, examples, stage=stage)
    (tmp_path / "my.rules").write_text(text)
    command("check", "my.rules")
    command("fmt", "--check", "my.rules")
    forked("verify", "my.rules", "--tries", "5")

    inputs = [x.clone().requires_grad_() for x in others if torch.is_tensor(x)]
    model = Holder(pattern, others[len(inputs) :])
    count, rewritten = firings(text, capture_stage(stage, model, *inputs))
    assert count in ([1] if stage == "forward" else [1, 2]), (
        f"{text}{rewritten.notes}{rewritten.graph}"
    )


@pytest.mark.parametrize(
    ("case", "stage"),
    [("tail", "forward"), *(slow(c, s) for c in ("heads", "bias", "packing") for s in QUICK)],
)
def test_a_draft_fires_on_a_symbolic_batch(case, stage):
    pattern, replacement, examples, others = CASES[case]
    inputs = [x.clone() for x in others if torch.is_tensor(x)]
    private.mark_dynamic(inputs[0], 0)
    graph = capture_stage(stage, Holder(pattern, others[len(inputs) :]), *inputs)
    assert "s0" in graph
    assert firings(regraft.draft(pattern, replacement, examples, stage=stage), graph)[0] == 1


@pytest.mark.parametrize("dynamic", [False, slow(True)])
def test_a_draft_fires_in_llama_and_keeps_its_loss(dynamic):
    model, ids = models.llama(layers=1), torch.ones(2, 5, dtype=torch.int64)
    rules = regraft.RuleSet(["norm"], texts={"norm": regraft.draft(spelt_norm, fused_norm)})
    shapes = {"input_ids": {1: torch.export.Dim.AUTO}} if dynamic else None
    program = torch.export.export(model, (), {"input_ids": ids}, dynamic_shapes=shapes)
    apply = regraft.FxPass(rules)
    apply(program)
    assert apply.fired == {"spelt_norm": 3}
    torch.testing.assert_close(program.module()(input_ids=ids).logits, model(ids).logits)


def test_the_text_is_what_one_would_write():
    def squared_distance(a, b, scale=2.0):
        gap = a - b
        return gap * gap * scale

    def expanded(a, b, scale):
        total = a + b
        return (total * total - a * b * 4) * scale

    assert regraft.draft(squared_distance, expanded, name="expand") == (
        "stage forward\n\n"
        "rule expand once approximate:\n"
        "  y @ aten.mul.Tensor(aten.mul.Tensor(sub @ aten.sub.Tensor(a, b), sub), scale)\n"
        "  where all([dtype(t) in [f16, bf16, f32, f64] for t in [a, b]])\n"
        "  where not is_tensor(scale)\n"
        "  => let add = aten.add.Tensor(a, b)\n"
        "     replace y with aten.mul.Tensor(\n"
        "       aten.sub.Tensor(aten.mul.Tensor(add, add),"
        " aten.mul.Tensor(aten.mul.Tensor(a, b), 4)), scale)\n"
    )


def test_the_manual_shows_what_its_programs_print(root, capsys):
    page = (root / "docs/drafting.md").read_text()
    pairs = re.findall(r"```python run\n(.*?)```\s+```rules\n(.*?)```", page, re.DOTALL)
    assert len(pairs) == 2
    for program, shown in pairs:
        exec(program, {})
        assert capsys.readouterr().out == shown + "\n"


def conditions(*arguments, **options):
    return re.findall(r"^  where (.*)", regraft.draft(*arguments, **options), re.M)


def test_what_the_functions_take_for_granted_becomes_a_condition():
    def only_if_long(x):
        return x.sum(0) if x.shape[0] > 4 else x

    def lowest(x):
        return x.clamp(min=torch.finfo(x.dtype).min)

    def by_rank(x):
        return x.sum(x.dim() - 1)

    def by_logarithm(x):
        return x.exp() * math.log(x.shape[0])

    assert "shape(x)[0] > 4" in conditions(only_if_long, lambda x: x.flip(0).sum(0))
    assert "dtype(x) == f32" in conditions(lowest, lambda x: x + 0)
    assert "rank(x) == 2" in conditions(by_rank, lambda x: x.sum(-1))
    assert any("shape(x)[0] == 8" in c for c in conditions(by_logarithm, lambda x: x.exp()))


@pytest.mark.parametrize(
    ("test", "condition"),
    [
        (lambda x, y: x.shape == y.shape, r"shape\([xy]\)\[-?\d\] == shape\([xy]\)"),
        (lambda x, y: y.shape[0] != 1, r"shape\(y\)\[0\] != 1"),
        (lambda x, y: y.shape[0] > 0, r"shape\(y\)\[0\] > 0"),
    ],
)
def test_a_branch_is_a_condition_though_tracing_knew_its_answer(test, condition):
    found = conditions(
        lambda x, y: (x + y).sum(), lambda x, y: x.sum() + y.sum() if test(x, y) else (y + x).sum()
    )
    assert any(re.match(condition, each) for each in found), found


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (lambda x, d=-1: x.softmax(d), lambda x, d: x[None].softmax(d)[0]),
        (lambda x, d=-1: x.sum(d), lambda x, d: x.flip(d).sum(d + x.dim())),
        (lambda x, d=(-1, -2): x.sum(d), lambda x, d: x[None].sum(d)[0]),
    ],
)
def test_a_negative_dimension_keeps_its_meaning(pattern, replacement):
    x = randn(3, 3, 3)
    rules = regraft.RuleSet(["d"], texts={"d": regraft.draft(pattern, replacement, [x])})
    apply = regraft.FxPass(rules)
    program = apply(torch.export.export(Holder(pattern, []), (x,)))
    assert apply.fired
    torch.testing.assert_close(program.module()(x), [pattern(x)])


def test_a_size_of_one_in_an_example_is_no_constant():
    text = regraft.draft(lambda x: x.sum(0), lambda x: x.mean(0) * x.shape[0], [randn(1, 4)])
    assert "aten.mean.dim(x, [0]), shape(x)[0])" in text
    assert "== 1" not in text


def test_a_setting_that_is_no_variable_is_named():
    def activate(x, smooth=True, bias=None):
        return x * x.sigmoid() if smooth else x.relu()

    text = regraft.draft(activate, lambda x, smooth: F.silu(x))
    assert "# Drafted for smooth=True, bias=None.\n" in text


def test_a_parameter_never_takes_a_name_that_means_something_else():
    text = regraft.draft(lambda rule, world: rule * world, lambda a, b: b * a + 0)
    assert "aten.mul.Tensor(rule_1, world_1)" in text


def test_dropout_in_the_pattern_goes_with_it():
    def pattern(x):
        return F.dropout(x, 0.0).exp().log()

    graph = capture_stage("forward", Holder(pattern, []), randn(3))
    count, rewritten = firings(regraft.draft(pattern, lambda x: x + 0), graph)
    assert count == 1
    assert "dropout" not in rewritten.graph.text()


WEIGHT = randn(8)


def writes(x):
    x += 1
    return x


def writes_a_part(x):
    y = x + 1
    y[0] = 0
    return y


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (
            lambda x: x.exp() if x.sum() > 0 else x,
            silu,
            r"test_draft.py:\d+: error: the pattern depends on what a tensor holds",
        ),
        (swish, lambda x: x * x.max().item(), "the replacement depends on what a tensor holds"),
        (swish, lambda x: x.as_strided(x.shape, x.stride()), r"asks for a tensor's stride\(\)"),
        (lambda x: x[x > 0], silu, "the pattern depends on what a tensor holds"),
        (writes, silu, "the pattern writes its argument 'x' in place"),
        (swish, lambda x: x.t().mul_(2), "the replacement writes its argument 'x' in place"),
        (swish, writes_a_part, "the replacement writes through a view"),
        (lambda x: (x + 1).relu_().exp(), silu, "no rule can match across a write"),
        (
            lambda x: x * WEIGHT,
            silu,
            r"test_draft.py:\d+: error: the pattern uses a tensor that is none",
        ),
        (swish, torch.nn.Linear(8, 8), "the replacement uses a tensor that is none"),
        (swish, lambda x, y: x * y, "the replacement takes 'y', which the pattern does not"),
        (lambda x, y: x.exp(), lambda x, y: x * y, "the rule needs 'y'"),
        (lambda x, n=2: x.exp(), lambda x, n: x * n, "the rule needs 'n'"),
        (swish, lambda x: x.double(), r"gives f32\[8, 8\], but the replacement f64\[8, 8\]"),
        (swish, lambda x: (x + 1, x + 2), r"but the replacement f32\[8, 8\] and f32"),
        (swish, lambda x: 1, "must return a tensor"),
        (lambda x: x, lambda x: x + 0, "returns 'x' as it is"),
        (swish, swish, "the very same calls"),
        (lambda x, y: (x.exp(), y.exp()), lambda x, y: (x + 1, y + 1), "share no tensor"),
        (lambda *xs: xs[0], silu, r"takes \*xs"),
        (lambda x: x.view(7, 11), silu, "(?s)fails on the examples.*give example inputs"),
    ],
)
def test_what_cannot_be_a_rule_is_refused(pattern, replacement, message):
    with pytest.raises(regraft.Error, match=message):
        regraft.draft(pattern, replacement)


SOURCE = """
import torch

print("loading")


@torch.library.custom_op("drafts::swish", mutates_args=())
def kernel(x: torch.Tensor, times: float) -> torch.Tensor:
    return x * x.sigmoid() * times


kernel.register_fake(lambda x, times: torch.empty_like(x))


def spelt(x, times):
    return (x * x.sigmoid() * times).neg()


def fused(x, times):
    return -kernel(x, times)


def examples():
    return torch.randn(2, 3), 2.0
"""


def test_the_command(command, forked, tmp_path):
    (tmp_path / "m.py").write_text(SOURCE)
    words = ["draft", "m.py:spelt", "m.py:fused", "--stage", "step"]
    printed = forked(*words, "--input", "x=f32[2, 3]", "--input", "times=2.0").stdout
    assert printed.startswith("op drafts.swish(Tensor x, float times) -> Tensor")
    forked(*words, "--inputs", "m.py:examples", "-o", "my.rules")
    assert (tmp_path / "my.rules").read_text() == printed
    command("check", "my.rules")
    command("fmt", "--check", "my.rules")
    forked("verify", "my.rules", "--import", "m.py", "--tries", "5")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["m.py", "m.py:fused"], "say which function of m.py is meant"),
        (["n.py:spelt", "m.py:fused"], "n.py: error: there is no such file"),
        (["m.py:spelt", "m.py:other"], "m.py has no function 'other'"),
        (["m.py:spelt", "m.py:fused", "-o", "m.py"], "would overwrite an input"),
        (["m.py:spelt", "m.py:fused", "--input", "x=float[2]"], "'float' is no dtype"),
        (["m.py:spelt", "m.py:fused", "--input", "z=1"], "an example for 'z'"),
        (["m.py:spelt", "m.py:fused", "--name", "a b"], "cannot be a rule's name"),
    ],
)
def test_the_commands_mistakes(words, message, forked, tmp_path):
    (tmp_path / "m.py").write_text(SOURCE)
    assert message in forked("draft", *words, status=1).stderr
