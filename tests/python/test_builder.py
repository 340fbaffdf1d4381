"""Building graphs from Python, without text."""

import pytest

import regraft
from regraft.terms import GraphName, Size, TensorType, Value, Word

MATRIX = TensorType("f32", [Size("2*s0"), 3])


@pytest.fixture
def builder():
    return regraft.Builder(regraft.RuleSet())


def test_what_is_built_reads_back_and_is_rewritten():
    rules = regraft.RuleSet("simplify")
    builder = regraft.Builder(rules, "step", stage="step")
    builder.declare("op my.scale(Tensor x, *, float by=1.0) -> Tensor is pure")
    x = builder.input(MATRIX, "x")
    twice = builder.call("aten.t", [builder.call("aten.t", [x])], name="x", tags={"id": [7]})
    assert twice == Value("x_2", MATRIX)
    builder.output([builder.call("my.scale", [twice], named={"by": 2}, type=MATRIX)])
    graph = builder.finish()
    assert rules.parse(graph.text()).nodes() == graph.nodes()
    assert "graph step(stage=step)" in graph.text()
    assert rules.rewrite(graph).graph.nodes()[1].arguments == [x, 2.0]
    with pytest.raises(regraft.Error, match="has finished"):
        builder.input(MATRIX)


def test_a_graph_may_name_an_earlier_one(builder):
    builder.output([builder.call("aten.neg", [builder.input(MATRIX)])])
    builder.next_graph("outer")
    given = [builder.input(Word("bool")), GraphName("main"), GraphName("main")]
    node = builder.add("control.cond", [*given, [builder.input(MATRIX)]], types=[MATRIX])
    builder.output(node.results)
    assert [graph.name for graph in builder.finish().file()] == ["main", "outer"]


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda b, x: b.call("aten.negg", [x]), "did you mean 'aten.neg'"),
        (lambda b, x: b.call("aten.mm", [x, x]), "aten.mm"),
        (lambda b, x: b.call("aten.neg", [Value("y", MATRIX)]), "'y' is no value"),
        (lambda b, x: b.call("aten.max.dim", [x, 0]), "needs 'add'"),
        (lambda b, x: b.call("aten.neg", [x], name="a b"), "cannot be the name"),
        (lambda b, x: b.call("aten.neg", [x], tags={"t": x}), "holds literals"),
        (lambda b, x: b.call("aten.neg", [x], tags={"t": Word("a}")}), "is not a name"),
        (lambda b, x: b.call("aten.neg", [x], tags={"t": 2**63}), "does not fit"),
        (lambda b, x: b.call("aten.neg", [x], tags={"t": nested(300)}), "nested over"),
        (lambda b, x: b.input(TensorType("f32", [Size("s0 +")])), "is not a size"),
        (lambda b, x: b.input(TensorType("f32", ["s0"])), "not a list of sizes"),
        (lambda b, x: b.input(TensorType("f33", [1])), "f33"),
        (lambda b, x: b.declare("type coin"), "declaration of an operator"),
        (lambda b, x: b.next_graph("other"), "return"),
    ],
)
def test_a_mistake_is_told_and_changes_nothing(builder, fault, message):
    x = builder.input(MATRIX, "x")
    with pytest.raises(regraft.Error, match=message):
        fault(builder, x)
    builder.output([x])
    assert [node.op for node in builder.finish().nodes()] == ["input", "return"]
