"""Rules that make and fold constants, under each host."""

import numpy
import pytest
import torch

import regraft

GRAPH = """regraft 1
graph g {
  %x = input : f32[s0, 3]
  %a = constant [1.0, 4.0, 9.0] : f32[3]
  %r = aten.sqrt(%a) : f32[3]
  %y = aten.mul.Tensor(%x, %r) : f32[s0, 3]
  return %y
}"""


class Scaled(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) / (torch.arange(3.0) + 1).sqrt() / 2


HALVE = """use constants
rule halve once: aten.div.Tensor(x, 2) => aten.mul.Tensor(x, constant([0.5]) : f32[])"""


def test_a_hosts_evaluator_gives_the_elements():
    rules = regraft.RuleSet("constants")

    def evaluate(graph):
        constant, call, _ = graph.nodes()
        assert call.op == "aten.sqrt"
        return [numpy.sqrt(constant.arguments[0]).tolist()]

    graph = rules.parse(GRAPH)
    assert "%r = constant [1.0, 2.0, 3.0]" in rules.rewrite(graph, evaluator=evaluate).graph.text()
    assert rules.rewrite(graph, evaluator=lambda graph: None).fired == {}
    with pytest.raises(TypeError, match="a list for each output"):
        rules.rewrite(graph, evaluator=lambda graph: 1)


def test_a_compiled_model_trains_with_folded_constants(tmp_path):
    (tmp_path / "my.rules").write_text(HALVE)
    plain, ours, x = Scaled(2, 3), Scaled(2, 3), torch.randn(4, 2)
    ours.load_state_dict(plain.state_dict())
    regraft.compile(ours, rules=[tmp_path / "my.rules"])
    for model in (plain, ours):
        model(x).square().sum().backward()
    torch.testing.assert_close(ours.weight.grad, plain.weight.grad)
    assert {"fold_constant", "halve"} <= regraft.report(ours).fired.keys()


def test_an_exported_program_gets_the_constants():
    model, x = Scaled(2, 3), torch.randn(4, 2)
    rewrite = regraft.FxPass(regraft.RuleSet("my.rules", texts={"my.rules": HALVE}))
    program = rewrite(torch.export.export(model, (x,)))
    torch.testing.assert_close(program.module()(x), model(x))
    assert "sqrt" not in str(program.graph) and rewrite.fired["halve"] == 1


def test_the_command_asks_pytorch_for_a_type_that_no_rule_gives(command, tmp_path):
    attended = "aten.scaled_dot_product_attention(x, x, x)"  # whose rule is for rank 4
    rule = f"rule r once changes random: aten.mul.Tensor(x, _) => aten.linalg_cross(x, {attended})"
    (tmp_path / "my.rules").write_text(rule)
    made = command("rewrite", "-", "-r", "my.rules", input=GRAPH.replace("s0", "2")).stdout
    assert "%y = aten.linalg_cross(%x, %x_scaled_dot_product_attention) : f32[2, 3]\n" in made


@pytest.mark.parametrize("line", ["[300] : u8[]", "[0.5] : i64[]", "[-129] : i8[]"])
def test_a_constant_must_fit_its_dtype_to_run(line, forked):
    graph = f"regraft 1\ngraph g {{\n%c = constant {line}\nreturn %c\n}}"
    assert "cannot hold" in forked("run", "-", input=graph, status=1).stderr


def test_a_model_with_a_nan_compiles():
    class Masked(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).masked_fill(x > 0, torch.nan) + torch.tensor([1, torch.nan])

    model, x = Masked(2, 2), torch.tensor([[1.0, -1.0], [-1.0, -1.0]])
    expected = model(x)
    torch.testing.assert_close(regraft.compile(model)(x), expected, equal_nan=True)


def test_a_nan_keeps_its_sign():
    class Signed(torch.nn.Module):
        def forward(self, x):
            return torch.copysign(x, -torch.full((2,), torch.nan))

    assert regraft.compile(Signed(), ["constants"])(torch.ones(2)).tolist() == [-1, -1]
