"""Rules of the forward stage, and the gradients of a live model."""

import copy
import warnings

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import regraft
from models import WIDTH, Pair


@torch.library.custom_op("paths::bare", mutates_args=())
def bare(x: torch.Tensor) -> torch.Tensor:
    return functional.silu(x)


@torch.library.custom_op("paths::whole", mutates_args=())
def whole(x: torch.Tensor) -> torch.Tensor:
    return functional.silu(x)


bare.register_fake(torch.empty_like)
whole.register_fake(torch.empty_like)
whole.register_autograd(
    lambda ctx, dy: torch.ops.aten.silu_backward(dy, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)

DETACH = "aten.silu(x) => aten.silu(aten.detach(x))"
MERGE = """y @ aten.linear(x, v, a) for z @ aten.linear(x, w, b) in users(x) where precedes(y, z)
  => let both = aten.linear(x, aten.cat([v, w]), aten.cat([a, b]))
     let parts = aten.split_with_sizes(both, [shape(v)[0], shape(w)[0]], 1)
     replace y with aten.contiguous(parts[0])
     replace z with aten.contiguous(parts[1])"""
CUTS = [
    DETACH,
    "aten.silu(x) => aten.silu(aten.detach_copy(x))",
    "aten.silu(x) => aten.silu(aten._to_copy(aten._to_copy(x, dtype=i32), dtype=f32))",
    "aten.silu(x) => aten.silu(aten.view.dtype(aten.view.dtype(x, i32), f32))",
    "aten.silu(x) => aten.silu(aten.round(x))",
    "aten.silu(x) => aten.ones_like(x)",
    "aten.silu(x) => aten.igamma(x, aten.ones_like(x))",
    "aten.silu(x) => paths.bare(x)",
    "aten.mul.Tensor(a @ aten.silu(_), _) => aten.clone(a)",
    "aten.mul.Tensor(a @ aten.silu(_), b) => aten.mul.Tensor(a, aten.detach(b))",
    "aten.linear(x, w, _) => aten.linear(x, w)",
]


def gated(m, x):
    return functional.silu(m.a(x)) * m.b(x)


def compiled(tmp_path, model, rule, words="once"):
    (tmp_path / "my.rules").write_text(f"stage forward\nrule r {words}: {rule}")
    return regraft.compile(model, [tmp_path / "my.rules"])


def assert_same_gradients(model, reference):
    x = torch.randn(3, WIDTH)
    for each in (model, reference):
        each(x).sum().backward()
    for own, plain in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(own.grad, plain.grad)


@pytest.mark.parametrize("rule", CUTS)
def test_a_firing_that_cuts_a_gradient_is_refused(tmp_path, rule):
    reference = Pair(gated)
    model = compiled(tmp_path, copy.deepcopy(reference), rule)
    with pytest.warns(UserWarning, match="rule 'r' .* would no longer reach"):
        assert_same_gradients(model, reference)
    assert "r" not in regraft.report(model).fired


def test_a_firing_that_opens_a_path_is_refused(tmp_path):
    reference = Pair(lambda m, x: m.b(m.a(x).detach()))
    model = compiled(tmp_path, copy.deepcopy(reference), "aten.detach(x) => x")
    with pytest.warns(UserWarning, match="would come to reach"):
        assert_same_gradients(model, reference)


def checkpointed(m, x):
    return checkpoint(gated, m, x, use_reentrant=False)


def written_through_a_view(m, x):
    y = torch.zeros_like(x)
    y[:2] = m.a(x)[:2]
    return m.b(functional.silu(y))


@pytest.mark.parametrize("forward", [checkpointed, written_through_a_view])
def test_a_gradient_is_followed_wherever_it_comes_from(tmp_path, forward):
    reference = Pair(forward)
    with pytest.warns(UserWarning, match="would no longer reach"):
        assert_same_gradients(compiled(tmp_path, copy.deepcopy(reference), DETACH), reference)


@pytest.mark.parametrize(
    "rule",
    [
        "aten.silu(x) => paths.whole(x)",
        "aten.silu(x) => aten.mul.Tensor(x, aten.sigmoid(x))",
        "aten.silu(x) => aten.silu(aten.add.Tensor(x, aten.zeros_like(aten.detach(x))))",
        MERGE,
    ],
)
def test_another_way_to_the_same_operands_is_taken(tmp_path, rule):
    reference = Pair(gated)
    model = compiled(tmp_path, copy.deepcopy(reference), rule)
    assert_same_gradients(model, reference)
    assert regraft.report(model).fired["r"] == 1


def teacher(m, x):
    with torch.no_grad():
        target = functional.silu(m.a(x))
    return target * m.b(x)


@pytest.mark.parametrize("way", ["frozen", "no_grad inside", "no_grad outside", "declared"])
def test_a_cut_is_allowed_where_no_gradient_goes_or_the_rule_says_so(tmp_path, way):
    model = Pair(teacher if way == "no_grad inside" else gated)
    model.a.requires_grad_(way != "frozen")
    compiled(tmp_path, model, DETACH, "once changes gradients" if way == "declared" else "once")
    with torch.set_grad_enabled(way != "no_grad outside"):
        model(torch.randn(3, WIDTH))
    assert regraft.report(model).fired["r"] == 1


def test_an_fx_pass_keeps_the_paths_unless_it_is_for_inference():
    rules = regraft.RuleSet("my.rules", texts={"my.rules": f"stage forward rule r once: {DETACH}"})
    apply = regraft.FxPass(rules)
    program = torch.export.export(Pair(gated), (torch.randn(3, WIDTH),))
    with pytest.warns(UserWarning, match="would no longer reach"):
        apply(program)
    assert not apply.fired
    with torch.no_grad(), warnings.catch_warnings(action="error"):
        apply(program)
    assert apply.fired == {"r": 1}


def test_a_frozen_product_does_not_come_to_need_a_gradient(tmp_path):
    model = Pair(lambda m, x: (m.a(x), m.b(x)))
    model.b.requires_grad_(False)
    with pytest.warns(UserWarning, match="would come to need a gradient"):
        results = compiled(tmp_path, model, MERGE)(torch.randn(3, WIDTH))
    assert [result.requires_grad for result in results] == [True, False]


@pytest.mark.filterwarnings("ignore:.*the caller may write that after forward")
@pytest.mark.parametrize("stage", ["forward", "step"])
def test_a_copy_that_backward_reads_stays(tmp_path, stage):
    (tmp_path / "my.rules").write_text(f"stage {stage} rule r: aten.clone(x) => x")
    model = regraft.compile(Pair(lambda m, x: m.a(x.clone())), [tmp_path / "my.rules"])
    loss = model(staging := torch.ones(2, WIDTH)).sum()
    staging.data.fill_(5)
    loss.backward()
    assert model.a.weight.grad.unique().tolist() == [2]
    with torch.no_grad():
        model(staging)
    assert regraft.report(model).fired["r"] == 1


def hooked_norm(m, x):
    hidden = m.a(x)
    normed = hidden * torch.rsqrt(hidden.pow(2).mean(-1, keepdim=True) + 1e-6)
    result = m.b.bias * normed
    normed.register_hook(lambda gradient: gradient * 3)
    return result


def test_no_fusion_leads_a_gradient_past_a_later_hook():
    reference = Pair(hooked_norm)
    assert_same_gradients(regraft.compile(copy.deepcopy(reference)), reference)
