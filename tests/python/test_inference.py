"""The inference set, against eager PyTorch."""

import copy
import gc
import io

import peft
import pytest
import torch
import transformers
from torch import nn

import regraft
from conftest import slow
from models import llama, next_token, tiny
from ranks import assert_same, like_one_process, on_ranks, seeded, steps
from regraft._api import planner_of
from regraft._integrations.fx_pass import OPERATOR

PROMPT = torch.tensor([[3, 4, 5, 6]])


def with_statistics(model):
    """A fresh norm would change almost nothing."""
    with torch.no_grad():
        for norm in (m for m in model.modules() if hasattr(m, "running_var")):
            for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
                tensor.uniform_(0.5, 1.5)
    return model.eval()


def twins(model, rules=("inference",), **settings):
    return copy.deepcopy(model), regraft.compile(model, rules, **settings)


def fired(model):
    return regraft.report(model).fired


def computations(model):
    return planner_of(model, "").held_results.computations()


class Block(nn.Module):
    """It works in place, as torchvision's and timm's do."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(True))
        self.second = nn.Sequential(nn.Conv2d(4, 4, 3, 1, 1, groups=2), nn.BatchNorm2d(4))
        self.gate, self.up = nn.Linear(64, 5), nn.Linear(64, 5, bias=False)

    def forward(self, x):
        x = self.first(x)
        y = self.second(x)
        y += x
        y = y.relu_().flatten(1)
        return self.gate(y) * self.up(y)


def block():
    torch.manual_seed(0)
    return with_statistics(Block()), torch.randn(2, 3, 6, 6)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.pairs = nn.ModuleList(
            nn.Sequential(*pair)
            for pair in [
                (nn.Conv1d(4, 6, 3, groups=2), nn.BatchNorm1d(6, affine=False)),
                (nn.Conv2d(4, 4, 2, dilation=2, padding="same", groups=4), nn.BatchNorm2d(4, 0.1)),
                (nn.Conv3d(4, 6, 2, stride=2, bias=False), nn.BatchNorm3d(6)),
                (nn.ConvTranspose2d(4, 6, 3, 2, output_padding=1), nn.BatchNorm2d(6)),
                (nn.Linear(4, 6), nn.BatchNorm1d(6)),
                (nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6)),
                # In these two, the norm's channels are not those of the weight's rows.
                (nn.Linear(4, 4), nn.BatchNorm1d(4)),
                (nn.ConvTranspose1d(4, 4, 1, groups=2), nn.BatchNorm1d(4)),
            ]
        )

    def forward(self, *inputs):
        return [pair(x) for pair, x in zip(self.pairs, inputs, strict=True)]


@torch.no_grad()
def test_norms_fold_into_each_kind_of_layer():
    inputs = [torch.randn([2] + [4] * rank) for rank in (2, 3, 4, 3, 1, 1, 2, 2)]
    plain, model = twins(with_statistics(Layers()))
    assert_same(model(*inputs), plain(*inputs))
    assert fired(model)["fold_batch_norm"] == 6
    inference = regraft.FxPass(["inference"])
    program = inference(torch.export.export(plain, tuple(inputs)))
    assert_same(program.module()(*inputs), plain(*inputs))
    assert inference.fired["fold_batch_norm"] == 6


def train_a_step(model, x):
    with torch.enable_grad():
        model.train()(x).sum().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    model.eval().zero_grad()


def update_statistics(model, x):
    model.train()(x + 1)
    model.eval()


def update_statistics_uncompiled(model, x):
    model.first.train()(x + 1)
    model.eval()


def scaled_state(model):
    return {name: tensor * 2 for name, tensor in model.state_dict().items()}


@torch.inference_mode()
def write_in_inference_mode(model, _):
    model.second[0].bias[1] = 3


CHANGES = [
    train_a_step,
    update_statistics,
    update_statistics_uncompiled,
    write_in_inference_mode,
    lambda model, _: model.load_state_dict(scaled_state(model)),
    lambda model, _: model.up.weight.data.mul_(2),
    lambda model, _: setattr(model.gate.weight, "data", model.gate.weight.data / 2),
    lambda model, _: setattr(model.first[1], "running_var", model.first[1].running_var + 1),
    lambda model, _: model.load_state_dict(scaled_state(model), assign=True),
]


@torch.no_grad()
def test_results_follow_the_model():
    model, x = block()
    plain, model = twins(model)
    last = model(x)
    assert fired(model).items() >= {"fold_batch_norm": 2, "pack_products": 1}.items()
    assert fired(model)["convolve_unrestored"] == 1
    size = regraft.report(model).precomputed_bytes
    for change in CHANGES:
        for each in (plain, model):
            change(each, x)
        assert not torch.allclose(last, last := model(x))
        count = computations(model)
        torch.testing.assert_close(model(x), plain(x), rtol=1e-4, atol=1e-4)
        assert computations(model) == count
        assert size <= regraft.report(model).precomputed_bytes < 1.5 * size  # training has some


@pytest.mark.parametrize(
    ("form", "tolerance"),
    [
        ({"memory_format": torch.channels_last}, 2e-5),
        slow({"dtype": torch.float64}, 1e-12),
        slow({"dtype": torch.bfloat16}, 0.1),
    ],
)
@torch.no_grad()
def test_a_model_is_converted(form, tolerance):
    model, x = block()
    plain, model = twins(model)
    model(x)
    x = x.to(**form)
    assert_same(model.to(**form)(x), plain.to(**form)(x), tolerance)
    count = computations(model)
    model(x)
    assert computations(model) == count > 3


@torch.no_grad()
def test_an_image_stays_channels_last_through_one_channel():
    plain, model = twins(nn.Sequential(nn.Conv2d(4, 1, 1), nn.Conv2d(1, 4, 3)).eval())
    x = torch.randn(2, 4, 6, 6).to(memory_format=torch.channels_last)
    torch.testing.assert_close(model(x), plain(x), check_stride=True)


@torch.no_grad()
def test_no_weight_is_scaled_past_f16():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2)).eval().half()
    for weight in (model[0].weight, model[1].weight):
        weight.fill_(300)
    plain, model = twins(model)
    x = torch.full((3, 2), 1e-3, dtype=torch.float16)
    torch.testing.assert_close(model(x), plain(x))


@torch.no_grad()
def test_an_exported_convolution_follows_autocast():
    model, x = nn.Conv2d(3, 8, 3).eval(), torch.randn(1, 3, 8, 8)
    apply = regraft.FxPass(["inference"])
    module = apply(torch.export.export(model, (x,))).module()
    assert apply.fired["pack_convolution"] == 1
    with torch.autocast("cpu"):
        torch.testing.assert_close(module(x), model(x))


@pytest.mark.parametrize("executor", [slow("inductor"), "native"])
@torch.no_grad()
def test_batches_of_any_size_and_a_nan_with_onednn_or_without(executor):
    model, x = block()
    plain, model = twins(model, executor=executor)
    x[0, 0, 0, 0] = torch.nan
    for rows, enabled in ((2, True), (1, True), (2, False)):
        with torch.backends.mkldnn.flags(enabled, allow_tf32=None):
            torch.testing.assert_close(model(x[:rows]), plain(x[:rows]), equal_nan=True)


@pytest.mark.slow
@torch.no_grad()
def test_casts_of_autocast_are_held():
    model, x = block()
    plain, model = twins(model)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(model(x), plain(x), 0.1)
    assert fired(model).items() >= {"fold_batch_norm": 2, "pack_products": 1}.items()


@pytest.mark.slow
@torch.inference_mode()
def test_resnet_18():
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
    )
    plain, model = twins(with_statistics(transformers.ResNetModel(config)))
    for size in (64, 33):
        x = torch.randn(2, 3, size, size)
        actual, expected = model(x).last_hidden_state, plain(x).last_hidden_state
        assert actual.stride() == expected.stride()
        assert (actual - expected).abs().max() < 1e-5 * expected.abs().max()
    assert fired(model)["fold_batch_norm"] == fired(model)["pack_convolution"] == 40


def generated(model, prompt=PROMPT, **settings):
    wanted = {"output_logits": True, "return_dict_in_generate": True, "use_cache": True}
    made = model.eval().generate(prompt, min_new_tokens=4, max_new_tokens=4, **wanted, **settings)
    return made.sequences, made.logits


def test_generate_runs_the_packed_graphs():
    plain, model = twins(llama(layers=1))
    assert_same(generated(model), generated(plain))
    graphs = regraft.report(model).graphs
    assert fired(model)["pack_products"] == 2 * len(graphs) == 2 * fired(model)["group_heads"] == 4
    count = computations(model)
    longer = PROMPT.repeat(1, 2)
    assert_same(generated(model, longer), generated(plain, longer))
    assert (computations(model), len(regraft.report(model).graphs)) == (count, len(graphs))
    packed = (p.nbytes for n, p in model.named_parameters() if n.split(".")[-2][0] in "qkvgu")
    assert 0 <= regraft.report(model).precomputed_bytes - sum(packed) < 100


def test_generate_can_stay_uncompiled():
    plain, model = twins(llama(layers=1), options={"compile_generation": False})
    assert_same(generated(model), generated(plain))
    assert not regraft.report(model).compiles


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen2", "gemma", "gpt2", "opt", "mixtral"])
def test_other_models_generate_padded_batches_and_beams(kind):
    plain, model = twins(tiny(kind))
    prompts = torch.tensor([[3, 4, 5, 6], [0, 0, 7, 8]])
    settings = {"attention_mask": prompts > 0, "num_beams": 2, "eos_token_id": 1}
    with torch.inference_mode():
        assert_same(generated(model, prompts, **settings), generated(plain, prompts, **settings))
    assert regraft.report(model).graphs


def lora():
    config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(llama(layers=1), config)


def train_and_evaluate(model, ranks):
    losses = []
    for _ in range(2):
        steps(model.train(), ranks, next_token, count=1)
        with torch.no_grad():
            losses.append(next_token(model.eval(), seeded(0, 0)))
    return losses


@pytest.mark.slow
def test_adapters_train_on_packed_weights_and_merge():
    model = like_one_process(lora, train_and_evaluate, ["inference"])
    assert all("precomputed" in graph for graph in regraft.report(model).graphs)
    with torch.no_grad():
        with model.disable_adapter():
            base = model(PROMPT).logits
        adapted = model(PROMPT).logits
        model.merge_adapter()
        assert_same(model(PROMPT).logits, adapted)
        model.unmerge_adapter()
        with model.disable_adapter():
            assert_same(model(PROMPT).logits, base)
    assert not torch.allclose(base, adapted)


def test_gradients_pass_frozen_layers_that_are_folded_or_packed():
    model, x = block()
    for frozen in (model.first, model.gate, model.up):
        frozen.requires_grad_(False)
    plain, model = twins(model)
    for each in (plain, model):
        each(x).square().sum().backward()
    assert_same(*([p.grad for p in each.second.parameters()] for each in (model, plain)), 1e-4)
    assert fired(model).items() >= {"fold_batch_norm": 1, "pack_products": 1}.items()


def beside(rules):
    def loop(model, ranks):
        return train_and_evaluate(model, ranks), generated(model)

    model = like_one_process(lambda: llama(layers=1), loop, [*rules, "inference"])
    assert ("pack_products" in fired(model)) == (rules == ["ddp"])


@pytest.mark.slow
@pytest.mark.parametrize("rules", [["ddp"], ["zero3", "schedule"]])
def test_beside_the_sharding_sets(rules):
    on_ranks(2, beside, rules)


def test_a_users_rule_needs_only_precompute(tmp_path):
    (tmp_path / "my.rules").write_text(
        "use precompute\n"
        "rule scale_weight approximate: aten.mul.Tensor(aten.mm(x, w), 3.0)\n"
        "  => aten.mm(x, aten.mul.Tensor(w, 3.0))\n"
    )
    model, x = nn.Linear(4, 4, bias=False), torch.randn(2, 4)
    model.register_forward_hook(lambda module, given, y: y * 3.0)
    plain, model = twins(model, [tmp_path / "my.rules"])
    with torch.no_grad():
        assert_same([model(x), model(x)], [plain(x)] * 2)
    assert (computations(model), regraft.report(model).precomputed_bytes) == (1, 64)


def test_an_exported_program_follows_its_weights_and_frees_what_it_holds():
    (model, x), inference = block(), regraft.FxPass(["inference"])
    gc.collect()
    count, size = OPERATOR.held.computations(), OPERATOR.held.bytes()
    with torch.no_grad():
        program = inference(torch.export.export(model, (x,)))
        program.validate()
        module = program.module()
        assert_same([module(x), module(x)], [model(x)] * 2)
        assert OPERATOR.held.computations() == count + 4
        model.first[1].running_mean.data.add_(1)
        assert_same(module(x), model(x))
        torch.export.save(program, saved := io.BytesIO())
        assert_same(torch.export.load(saved).module()(x), model(x))
    calls = [str(node.target) for node in program.graph.nodes]
    assert not [call for call in calls if "batch_norm" in call or "cat" in call]
    assert calls.count("regraft.packed_convolution.default") == 2
    # Though it was rewritten for inference, it can be differentiated.
    gradients = (torch.autograd.grad(each(x).sum(), model.parameters()) for each in (module, model))
    assert_same(*gradients, 1e-4)
    del model, program, module, gradients
    gc.collect()
    assert OPERATOR.held.bytes() == size


@torch.no_grad()
def test_an_exported_program_says_that_its_weights_have_another_dtype():
    model, x = block()
    module = regraft.FxPass(["inference"])(torch.export.export(model, (x,))).module(
        check_guards=False
    )
    with pytest.raises(regraft.Error, match="convert the model first"):
        module.double()(x.double())


def test_a_pass_with_gradients_leaves_trainable_weights_alone():
    (model, x), inference = block(), regraft.FxPass(["inference"])
    model.second.requires_grad_(False)
    module = inference(torch.fx.symbolic_trace(model), [x])
    assert inference.fired["fold_batch_norm"] == 1
    assert "pack_products" not in inference.fired
    trained = [p for p in model.parameters() if p.requires_grad]
    assert_same(*(torch.autograd.grad(each(x).sum(), trained) for each in (module, model)), 1e-4)


@torch.no_grad()
def test_a_rewritten_module_can_be_rewritten_copied_and_compiled():
    (model, x), inference = block(), regraft.FxPass(["inference"])
    module = inference(inference(torch.export.export(model, (x,)).module(check_guards=False)))
    assert inference.fired["fold_batch_norm"] == 2
    assert_same(copy.deepcopy(module)(x), model(x))
    assert_same(torch.compile(module, backend="aot_eager", fullgraph=True)(x), model(x))
