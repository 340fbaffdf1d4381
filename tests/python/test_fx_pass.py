"""Rules as a pass over FX graphs, exported programs and Inductor's graphs."""

import copy
import io

import pytest
import torch
import transformers
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import regraft

RULES = """
rule fuse_silu: aten.mul.Tensor(x, aten.sigmoid(x)) => aten.silu(x)
rule drop_negs: aten.neg(aten.neg(x)) => x
rule top: aten.amax(x, [d]) => aten.max.dim(x, d)[0]
"""
aten = torch.ops.aten


def fx_pass(rules=RULES, *sets):
    return regraft.FxPass(regraft.RuleSet([*sets, "my.rules"], texts={"my.rules": rules}))


def targets(module):
    return [node.target for node in module.graph.nodes if node.op == "call_function"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 6)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)
        a, b = self.linear(x).neg().neg().chunk(2, 1)
        return {"gate": a * torch.sigmoid(a), "top": b.amax(1), "rows": x.shape[0] * 2}


@pytest.mark.parametrize("decomposed", [False, True])
def test_an_exported_program(decomposed):
    block, shapes = Block(), [{0: torch.export.Dim("rows")}]
    program = torch.export.export(copy.deepcopy(block), (torch.randn(3, 4),), dynamic_shapes=shapes)
    program = program.run_decompositions({}) if decomposed else program
    rewrite = fx_pass()
    assert rewrite(program) is program
    assert rewrite.fired == {"fuse_silu": 1, "drop_negs": 1, "top": 1}
    assert aten.sigmoid.default not in targets(program)
    program.validate()
    torch.export.save(program, stored := io.BytesIO())
    module, x = torch.export.load(stored).module(), torch.randn(5, 4)
    torch.testing.assert_close(module(x), block(x))
    assert module.calls == 1


def test_a_module_of_python_calls_needs_examples():
    traced, x = torch.fx.symbolic_trace(Block()), torch.randn(3, 4)
    with pytest.raises(regraft.Error, match="example inputs"):
        fx_pass()(traced)
    rewritten = fx_pass()(traced, [x])
    assert aten.silu.default in targets(rewritten)
    torch.testing.assert_close(rewritten(x), traced(x))


def test_a_custom_backward_is_not_lost():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * x.sigmoid())
        backward = staticmethod(lambda context, gradient: -gradient)

    def reverse(x):
        return Reversed.apply(x)

    graph = torch.fx.Graph()
    graph.output(graph.call_function(reverse, (graph.placeholder("x"),)))
    traced, x = torch.fx.GraphModule({}, graph), torch.randn(1, 3)
    with pytest.raises(regraft.Error, match="custom autograd Function"):
        fx_pass()(traced, [x])
    with pytest.raises(regraft.Error, match="a list"):
        fx_pass()(traced, x)
    with torch.no_grad():
        assert aten.silu.default in targets(fx_pass()(traced, [x]))


def test_rules_see_module_paths():
    model = nn.Sequential(nn.ReLU(), nn.Sequential(nn.ReLU()))
    rewrite = fx_pass('rule r: y @ aten.relu(x) where module(y) == "1.0" => aten.abs(x)')
    program = rewrite(torch.export.export(model, (torch.randn(3),)))
    assert targets(program) == [aten.relu.default, aten.abs.default]


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_untouched_nodes_stay(mode):
    def function(x):
        y = torch.cat(x.split(2)[::-1]) + torch.tensor([1.0, 2, 3])
        return (y * y.sigmoid()).neg().neg().view(-1), None

    traced = make_fx(function, tracing_mode=mode)(x := torch.randn(4, 3))
    others = list(traced.graph.nodes)[:6]
    spelled = [node.format_node() for node in others]
    fx_pass()(traced).graph.lint()
    assert [node.format_node() for node in others] == spelled
    assert aten.silu.default in targets(traced)
    torch.testing.assert_close(traced(x), function(x))


def test_a_call_that_rules_cannot_see_may_write():
    def bump(x):
        x.add_(1)

    traced = make_fx(lambda x: x * x.sigmoid(), tracing_mode="fake")(torch.randn(3))
    x, sigmoid, *_ = traced.graph.nodes
    with traced.graph.inserting_after(sigmoid):
        traced.graph.call_function(bump, (x,))
    with pytest.warns(UserWarning, match="refused"):
        assert aten.silu.default not in targets(fx_pass()(traced))


def test_a_call_that_does_not_fit_its_signature_is_left_alone():
    traced = make_fx(lambda x: (x.cos(), x.neg().neg() + 1), tracing_mode="fake")(torch.randn(3))
    (cos,) = traced.graph.find_nodes(op="call_function", target=aten.cos.default)
    cos.kwargs = {"of_a_later_version": 1}
    assert targets(fx_pass()(traced)) == [aten.cos.default, aten.add.Tensor]
    assert cos.kwargs == {"of_a_later_version": 1}


def test_inputs_that_share_storage_are_not_taken_as_distinct():
    def function(x, alias):
        s = x.sigmoid()
        alias.add_(1)
        return x * s

    x = torch.randn(3)
    with pytest.warns(UserWarning, match="refused"):
        fx_pass()(make_fx(function, tracing_mode="fake")(x, x.view(3)))
    apart = make_fx(function, tracing_mode="fake")(x, x.clone())
    assert aten.silu.default in targets(fx_pass()(apart))


def test_gradients_stay_cut_off():
    class Cut(nn.Module):
        def forward(self, x):
            with torch.no_grad():
                s = x.sigmoid()
            return x * s + x.detach() * x.t().t()

    x = torch.randn(3, 3, requires_grad=True)
    rewrite = fx_pass(RULES, "simplify")
    module = rewrite(torch.export.export(Cut(), (x,))).module()
    assert rewrite.fired
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (module, Cut())))


def test_the_branches_of_a_condition():
    class Choice(nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: x * x.sigmoid(), lambda x: x.cos(), (x,))

    x, rewrite = torch.rand(3), fx_pass()
    module = rewrite(torch.export.export(Choice(), (x,))).module()
    assert rewrite.fired == {"fuse_silu": 1}
    torch.testing.assert_close([module(x), module(-x)], [Choice()(x), Choice()(-x)])


def test_a_llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=2, use_cache=False, **sizes)
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(32, (2, 8))
    rewrite = regraft.FxPass(["fuse", "simplify"])
    module = rewrite(torch.export.export(model, (tokens,))).module()
    assert torch.ops.regraft.swiglu.default in targets(module)
    torch.testing.assert_close(module(tokens).logits, model(tokens).logits)


def test_rules_that_fx_cannot_follow_leave_the_graph_alone():
    program = torch.export.export(nn.Linear(64, 64), (torch.randn(2, 64),))
    before = str(program.graph)
    with pytest.raises(regraft.Error, match=r"regraft\.compile shards"):
        regraft.FxPass("zero3", {"world": 2})(program)
    own = """op my.linear(Tensor x) -> Tensor is pure
               gives type(x) strides strides(x)
             rule r: aten.linear(x, ..) => my.linear(x)"""
    with pytest.raises(regraft.Error, match=r"no operator my\.linear"):
        fx_pass(own)(program)
    assert str(program.graph) == before


@pytest.mark.slow
def test_as_a_pass_of_inductor_whose_cache_hides_no_edit(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    x = torch.randn(5, 4, requires_grad=True)
    for op in ("cos", "tanh"):  # wrong on purpose, so that the result shows which rule ran
        torch.compiler.reset()
        rewrite = fx_pass(f"rule r: aten.sin(x) => aten.{op}(x)")
        options = {"post_grad_custom_post_pass": rewrite}
        compiled = torch.compile(lambda x: x.sin().view(-1), options=options, dynamic=True)
        torch.testing.assert_close(compiled(x), getattr(x, op)().view(-1))


def test_no_new_call_falls_under_an_autocast():
    class Angles(nn.Module):
        def forward(self, x):
            with torch.autocast("cpu"):
                return (x.unsqueeze(1) * x.unsqueeze(0)).cos()

    program = torch.export.export(Angles(), (x := torch.tensor([1001.0, 2003.0]),))
    rewrite = fx_pass(
        "rule outer once: aten.mul.Tensor(a @ aten.unsqueeze(_, 1), b) => aten.mm(a, b)"
    )
    with pytest.warns(UserWarning, match="autocast would run that in another dtype"):
        rewrite(program)
    torch.testing.assert_close(program.module()(x), Angles()(x))
