"""The forward stage, and the `fuse` set in Hugging Face models."""

import copy

import pytest
import torch
import transformers
from torch.nn import functional

import regraft
from conftest import slow
from models import VOCABULARY, WIDTH, Pair, llama, next_token, squared
from ranks import on_ranks, train_like_one_process

pytestmark = pytest.mark.filterwarnings("error:.*(forward stage|refused)")
LAYERS = 2
IN_ONE_GRAPH = {
    "fuse_rms_norm": 2 * LAYERS + 1,
    "fuse_swiglu": LAYERS,
    "fuse_rotary": 2 * LAYERS,
    "fuse_cross_entropy": 1,
}


def language_model(family):
    sizes = {"hidden_size": 16, "intermediate_size": 29, "num_hidden_layers": LAYERS}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=VOCABULARY, use_cache=False, **sizes, **heads
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, "norm" in name, 0.2)
    return model


def assert_fused(report, graphs):
    fired = {rule: report.fired.get(rule) for rule in IN_ONE_GRAPH}
    assert fired == {rule: graphs * count for rule, count in IN_ONE_GRAPH.items()}
    assert (len(report.graphs), report.uncompiled) == (graphs, [])
    for op in ("rsqrt", "silu", "neg", "_log_softmax"):
        assert f"aten.{op}(" not in report.graphs[-1]


def assert_same_step(model, reference, length, tolerance):
    ids = torch.randint(VOCABULARY, (2, length))
    losses = [each(input_ids=ids, labels=ids).loss for each in (model, reference)]
    torch.testing.assert_close(*losses, atol=0, rtol=tolerance)
    trained = [[p for p in m.parameters() if p.requires_grad] for m in (model, reference)]
    gradients = map(torch.autograd.grad, losses, trained)
    for ours, theirs in zip(*gradients, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm() + 1e-7


@pytest.mark.parametrize(
    ("family", "dtype", "frozen", "checkpointed"),
    [
        ("llama", torch.float32, True, True),
        slow("llama", torch.bfloat16, False, False),
        slow("mistral", torch.float32, False, False),
        slow("mistral", torch.bfloat16, True, True),
        slow("qwen2", torch.float32, False, True),
        ("qwen2", torch.bfloat16, True, False),
    ],
)
def test_it_fires_in_every_layer(family, dtype, frozen, checkpointed):
    reference = language_model(family).to(dtype)
    for name, parameter in reference.named_parameters():
        parameter.requires_grad_(not frozen or "v_proj" in name or "embed" in name)
    if checkpointed:
        reference.gradient_checkpointing_enable()
        reference.disable_input_require_grads()
    model = regraft.compile(copy.deepcopy(reference), ["fuse"])
    for length in (6, 9, 5):
        assert_same_step(model, reference, length, 1e-5 if dtype == torch.float32 else 0.1)
    assert_fused(regraft.report(model), 1)
    assert regraft.report(model).fired.get("read_narrow_logits", 0) == (dtype != torch.float32)


def test_it_fires_under_autocast_and_with_every_size_dynamic():
    reference, backend = language_model("llama"), regraft.backend(["fuse"])
    with torch.autocast("cpu"):
        assert_same_step(torch.compile(reference, backend=backend, dynamic=True), reference, 6, 0.1)
    for op in ("rms_norm", "swiglu", "rotary", "cross_entropy"):
        assert (
            regraft.report(backend).graphs[-1].count(f"regraft.{op}(") >= IN_ONE_GRAPH[f"fuse_{op}"]
        )


def train_sharded():
    model = train_like_one_process(llama, next_token, ["zero3", "schedule", "fuse"])
    graphs = regraft.report(model).graphs
    assert_fused(regraft.report(model), len(graphs))
    (line,) = (x for x in graphs[0].splitlines() if "swiglu(" in x and "layers.1" in x)
    assert 'module="model.layers.1.mlp"' in line


@pytest.mark.slow
def test_it_combines_with_sharding():
    on_ranks(2, train_sharded)


def no_gradient_through_the_gate(m, x):
    gate = m.a(x)
    with torch.no_grad():
        activated = functional.silu(gate)
    return activated * m.b(x) + gate


def around_what_aten_cannot_say(m, x):
    y = functional.silu(m.a(x)) * m.b(x) + torch.tensor([1.0, 2, 3, 4, 5])
    y[0] = 0
    first, _ = y.max(0)
    with torch.autocast("cpu"):
        z = functional.silu(m.a(y)) * m.b(y)
    branch = torch.cond(x.sum() > 0, lambda y: functional.silu(y) * y.cos(), torch.sin, (y,))
    return z.float().detach() * 1e-4 + branch + y.data + first


@pytest.mark.parametrize(
    ("forward", "firings"), [(no_gradient_through_the_gate, 0), (around_what_aten_cannot_say, 3)]
)
def test_rules_see_regions_of_plain_calls(forward, firings):
    model = train_like_one_process(lambda: Pair(forward), squared, ["fuse"], {})
    assert regraft.report(model).fired.get("fuse_swiglu", 0) == firings


def test_a_forward_rule_of_the_users_is_differentiated(tmp_path):
    (tmp_path / "my.rules").write_text(
        "stage forward\n"
        'rule turn once: aten.linear(x, w @ param("a.weight"), b) => '
        "aten.sin(aten.add.Tensor(aten.matmul(x, aten.t(w)), b))"
    )
    reference = Pair(lambda m, x: m.b(m.a(x).sin().tanh()))
    model = Pair()
    model.load_state_dict(reference.state_dict())
    regraft.compile(model, [tmp_path / "my.rules"])
    for each in (model, reference):
        each(torch.ones(2, WIDTH)).sum().backward()
    torch.testing.assert_close(model.a.weight.grad, reference.a.weight.grad)


def test_a_new_call_keeps_its_dtype_under_autocast(tmp_path):
    (tmp_path / "my.rules").write_text(
        "stage forward\n"
        "rule outer once: aten.mul.Tensor(a @ aten.unsqueeze(_, 1), b) => aten.mm(a, b)"
    )
    model = Pair(lambda m, x: (x.unsqueeze(1) * m.a.bias.unsqueeze(0)).cos())
    with torch.autocast("cpu"):
        expected = model(x := torch.tensor([1001.0, 2003.0]))
        torch.testing.assert_close(regraft.compile(model, [tmp_path / "my.rules"])(x), expected)
    assert regraft.report(model).fired["outer"] == 1
