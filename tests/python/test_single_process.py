"""What captured graphs hold, the backend, and the package's errors, with no process group."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import regraft
from models import WIDTH, Pair, squared
from ranks import train_like_one_process


@torch.library.custom_op("testing::gate", mutates_args=())
def gate(x: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
    return x * x.sigmoid() * scale


gate.register_fake(lambda x, scale=1.0: torch.empty_like(x))


def varying_batch(model, generator):
    rows = 2 + generator.initial_seed()
    return model(torch.randn(rows, WIDTH, generator=generator)).float().square().mean()


def under_autocast(m, x):
    with torch.autocast("cpu"):
        return m.b(m.a(x))


def convolution():
    layers = nn.Sequential(
        nn.Conv1d(1, 2, 2, padding=1, bias=False), nn.BatchNorm1d(2), nn.MaxPool1d(2)
    )
    return Pair(lambda m, x: m.layers(m.a(x)[:, None]), layers=layers)


FEATURES = {
    "constant [0.0, -inf": lambda: Pair(
        lambda m, x: m.a(x)[:, :2] * torch.tensor([0, -torch.inf]).exp()
    ),
    "%constant = input": lambda: Pair(lambda m, x: m.a(x) * torch.tensor([0.01] * 300).sum()),
    "sym.mul": lambda: Pair(lambda m, x: m.a(x).view(x.shape[0] * WIDTH) / x.shape[0] ** 0.5),
    "control.cond": lambda: Pair(
        lambda m, x: torch.cond(x.sum() > 0, m.a, m.b, (x,)) + m.a(m.b(x))
    ),
    "batch_norm": convolution,
    "dtype=bf16": lambda: Pair(under_autocast),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_graphs_hold(feature):
    model = train_like_one_process(FEATURES[feature], varying_batch, ["zero3", "simplify"])
    (graph,) = regraft.report(model).graphs
    assert feature in graph


def test_a_checkpoint_may_hold_a_batch_norm():
    def forward(m, x):
        return checkpoint(lambda x: m.norm(m.a(x)).sin(), x, use_reentrant=False)

    train_like_one_process(lambda: Pair(forward, norm=nn.BatchNorm1d(WIDTH)), squared)


def test_a_model_without_values_cannot_be_called():
    with torch.device("meta"):
        model = regraft.compile(Pair())
    with pytest.raises(regraft.Error, match=r"a\.weight is on the meta device"):
        squared(model, None)


def test_buffers_and_random_draws_follow_eager():
    model = Pair(lambda m, x: m.norm(torch.dropout(m.a(x), 0.5, True)), norm=nn.BatchNorm1d(WIDTH))
    reference = copy.deepcopy(model)
    for each in (regraft.compile(model), reference):
        torch.manual_seed(0)
        squared(each, None).backward()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    torch.testing.assert_close(model.a.weight.grad, reference.a.weight.grad)


def dropout_in_checkpoint(m, x):
    def body(x):
        return torch.dropout(m.a(x), 0.5, True).sin() * torch.rand_like(x)

    return m.b(checkpoint(body, checkpoint(body, x, use_reentrant=False), use_reentrant=False))


@pytest.mark.parametrize("native", [True, False])
def test_a_checkpoint_repeats_its_random_draws(native):
    reference = Pair(dropout_in_checkpoint)
    model = copy.deepcopy(reference)
    backend = regraft.backend(fw_compiler=None if native else lambda graph, _: graph)
    torch.compiler.reset()
    states = []
    for each in (torch.compile(model, backend=backend), reference):
        torch.manual_seed(0)
        squared(each, None).backward()
        states.append(torch.get_rng_state())
    torch.testing.assert_close(*states)
    torch.testing.assert_close(model.a.weight.grad, reference.a.weight.grad)
    assert regraft.report(backend).graphs[0].count("random.replay") == 4


def test_what_is_not_compiled_runs_right_and_is_listed_with_its_place():
    def mapped(x):
        return torch._higher_order_ops.map(torch.sin, x)

    def forward(m, x):
        x = m.a(x)
        torch._dynamo.graph_break()
        return m.b(x) + mapped(x.detach())

    with pytest.warns(UserWarning, match="leaves a function uncompiled"):
        model = train_like_one_process(lambda: Pair(forward), squared)
    notes = "\n".join(regraft.report(model).uncompiled)
    line = forward.__code__.co_firstlineno + 2
    assert f"test_single_process.py:{line}: in forward: the graph breaks" in notes
    assert "in mapped: the runtime cannot run map_impl" in notes


def test_capture_leaves_the_model_and_the_generator_as_they_were():
    model = Pair(lambda m, x: m.norm(torch.dropout(m.a(x), 0.5, True)), norm=nn.BatchNorm1d(WIDTH))
    x = torch.randn(4, WIDTH)
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert regraft.capture(model, x) == regraft.capture(model, x)
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before)
    assert type(model) is Pair


def test_capture_holds_every_graph_of_a_broken_forward():
    def forward(m, x):
        x = m.a(x)
        torch._dynamo.graph_break()
        return m.b(x)

    first, second = regraft.capture(Pair(forward), torch.ones(4, WIDTH)).split("\ngraph ")[1:]
    assert 'param "a.weight"' in first
    assert 'param "b.weight"' in second


def test_backend_rewrites_a_function():
    def function(x):
        y = x.neg().neg().sin()
        return y, y.detach()

    backend = regraft.backend(["simplify"])
    x = torch.randn(3, requires_grad=True)
    y, detached = torch.compile(function, backend=backend)(x)
    y.sum().backward()
    torch.testing.assert_close(x.grad, x.cos())
    assert not detached.requires_grad
    assert regraft.report(backend).fired["cancel_neg"] >= 1


def test_any_registered_operator_can_stand_in_a_replacement(tmp_path):
    (tmp_path / "my.rules").write_text(
        "rule fuse: aten.mul.Tensor(x, aten.sigmoid(x)) => testing.gate(x)"
    )
    backend = regraft.backend([tmp_path / "my.rules"])
    x = torch.randn(3, 4).t()
    result = torch.compile(lambda x: x * x.sigmoid(), backend=backend, dynamic=True)(x)
    torch.testing.assert_close(result, nn.functional.silu(x))
    assert "= testing.gate(" in regraft.report(backend).graphs[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rules": ["zeor3"]}, "did you mean 'zero3'"),
        ({"options": {"min_shard": 0}}, "no given rule set has an option 'min_shard'"),
        ({"options": {"world": 2}}, "the mesh's, 1"),
        ({"executor": "other"}, "there is no executor 'other'"),
    ],
)
def test_a_refused_compile_leaves_the_model_alone(arguments, message):
    model = Pair()
    with pytest.raises(regraft.Error, match=message):
        regraft.compile(model, **arguments)
    assert type(model) is Pair


def test_misuse_is_a_clear_error(tmp_path):
    model = regraft.compile(Pair())
    with pytest.raises(regraft.Error, match="already compiled"):
        regraft.compile(model)
    with pytest.raises(regraft.Error, match="takes a model from"):
        regraft.report(Pair())
    with pytest.raises(regraft.Error, match="would place parameters"):
        regraft.backend(["zero3"])
    (tmp_path / "my.rules").write_text(
        'stage layout rule r once: p @ param(_) => tag p placement = "shard"'
    )
    with pytest.raises(regraft.Error, match=r"disagree on whether a\.weight is sharded"):
        squared(regraft.compile(Pair(), [tmp_path / "my.rules"]), None)


def test_each_stage_is_dumped_before_and_after(command, tmp_path):
    options = {"min_shard_bytes": 0}
    model = regraft.compile(nn.Linear(4, 3), ["zero3"], options=options, dump=tmp_path / "dump")
    model(torch.ones(2, 4)).sum().backward()
    files = sorted((tmp_path / "dump").iterdir())
    stages = ("000-layout", "001-capture", "002-step")
    assert [file.stem for file in files] == [
        f"{s}.{when}" for s in stages for when in ("after", "before")
    ]
    assert files[-2].read_text() == regraft.report(model).graphs[0]
    for after, before in zip(files[::2], files[1::2], strict=True):
        assert (
            command("rewrite", before, "-rzero3", "-Dmin_shard_bytes=0").stdout == after.read_text()
        )


def test_a_functional_transform_inside_forward():
    def forward(m, x):
        return m.b(torch.func.grad(lambda y: m.a(y).sin().sum())(x))

    train_like_one_process(lambda: Pair(forward), squared)
