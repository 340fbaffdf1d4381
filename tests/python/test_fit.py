"""Folders that fit a model, and folders that `regraft.load` must refuse."""

import json
import warnings

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import models
import regraft
from models import Pair
from ranks import assert_same_weights
from test_checkpoints import seeded

pytestmark = pytest.mark.filterwarnings("error::UserWarning:test_fit")

HALVES = torch.full((4, 4), 0.5)
FP8 = HALVES.to(torch.float8_e4m3fn)
QUERY = "model.layers.0.self_attn.q_proj"


def store(folder, state, **config):
    state = {key: tensor.clone() for key, tensor in state.items()}
    safetensors.torch.save_file(state, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def refuses(model, folder, message):
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    with pytest.raises(regraft.Error, match=message):
        regraft.load(model, folder)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def linear():
    return nn.Sequential(nn.Linear(4, 4, bias=False))


@pytest.mark.parametrize(
    ("state", "config", "message"),
    [
        ({"0.weight": (HALVES * 254).to(torch.int8)}, {}, "0.weight is I8 .* dequantize"),
        ({"0.weight": torch.zeros(8, 1, dtype=torch.uint8)}, {}, "0.weight is U8"),
        ({"0.weight": FP8, "0.weight_scale_inv": torch.ones(1)}, {}, "is F8_E4M3"),
        ({"0.weight": FP8}, {"quantization_config": {"quant_method": "fp8"}}, "is F8_E4M3"),
        ({"0.weight": HALVES * 1j}, {}, "is C64"),
        ({"0.weight": HALVES, "0.bias": HALVES[0]}, {}, "no place for 0.bias"),
        ({"0.weight": HALVES, "1.weight": HALVES}, {}, "no place for 1.weight"),
        ({"0.weight": HALVES[:3]}, {}, r"\[3, 4\] there, but \[4, 4\]"),
        ({"weight": HALVES}, {}, "not this model's: 0.weight cannot be found"),
    ],
)
def test_a_layer_refuses(tmp_path, state, config, message):
    refuses(linear(), store(tmp_path, state, **config), message)


@pytest.mark.parametrize(
    "stored", [FP8, HALVES.half(), HALVES.double()], ids=lambda t: str(t.dtype)
)
def test_a_cast_that_keeps_the_meaning(tmp_path, stored):
    regraft.load(model := linear(), store(tmp_path, {"0.weight": stored}))
    assert model[0].weight.equal(HALVES)


def test_a_buffer_takes_any_dtype_that_holds_its_values(tmp_path):
    model = nn.Module()
    model.register_buffer("counts", torch.zeros(2, dtype=torch.int64))
    refuses(model, store(tmp_path, {"counts": torch.tensor([1, 2.5])}), "counts is F32")
    regraft.load(model, store(tmp_path, {"counts": torch.tensor([1, 2.0])}))
    assert model.counts.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("key", "shape", "message"),
    [
        ("lm_head.weight", (53, 16), "differ there, but are tied"),
        ("lm_head.bias", (53,), "no place for lm_head.bias"),
        (f"{QUERY}.bias", (16,), "no place for .*q_proj.bias"),
        ("model.layers.0.self_attn.q_norm.weight", (4,), "no place for .*q_norm"),
        ("model.layers.2.mlp.up_proj.weight", (29, 16), "no place for model.layers.2"),
        ("model.embed_positions.weight", (9, 16), "no place for model.embed_positions"),
    ],
)
def test_a_language_model_refuses_one_more_tensor_unless_it_is_ignored(
    tmp_path, key, shape, message
):
    store(tmp_path, seeded().state_dict() | {key: torch.ones(shape)})
    refuses(model := models.llama(), tmp_path, message)
    regraft.load(model, tmp_path, ignore=[f"{key[:-2]}*"])
    assert_same_weights(model, seeded(), 0)


def test_constants_that_older_versions_saved_and_both_names_of_a_tie(tmp_path):
    stale = {
        "transformer.h.0.attn.bias": torch.ones(1, 1, 8, 8, dtype=torch.uint8),
        "transformer.h.0.attn.masked_bias": torch.tensor(-1e4),
    }
    frequencies = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2)}
    for build, more in ((models.gpt2, stale), (models.llama, frequencies)):
        regraft.load(model := build(), store(tmp_path, seeded(build).state_dict() | more))
        assert_same_weights(model, seeded(build), 0)
    model._keys_to_ignore_on_load_unexpected = [r"layers\.61\."]
    regraft.load(model, store(tmp_path, model.state_dict() | {"model.layers.61.w": HALVES}))


SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
BERT = transformers.BertConfig(vocab_size=9, **SMALL)
ROBERTA = transformers.RobertaConfig(vocab_size=9, **SMALL)
LLAMA = transformers.LlamaConfig(vocab_size=9, **SMALL)
T5 = transformers.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
BART = transformers.BartConfig(vocab_size=9, d_model=16, encoder_layers=1, decoder_layers=1)


@pytest.mark.parametrize(
    ("config", "writer", "reader"),
    [
        (LLAMA, "LlamaForCausalLM", "LlamaForSequenceClassification"),
        (LLAMA, "LlamaForCausalLM", "LlamaModel"),
        (BERT, "BertForPreTraining", "BertForMaskedLM"),
        (BERT, "BertModel", "BertForTokenClassification"),
        (ROBERTA, "RobertaForTokenClassification", "RobertaForSequenceClassification"),
        (T5, "T5ForConditionalGeneration", "T5EncoderModel"),
        (BART, "BartForConditionalGeneration", "BartModel"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_folder_for_another_task_loads_as_in_transformers(tmp_path, config, writer, reader):
    getattr(transformers, writer)(config).save_pretrained(tmp_path)
    kind = getattr(transformers, reader)
    expected, report = kind.from_pretrained(tmp_path, output_loading_info=True)
    with warnings.catch_warnings(record=True, action="always") as told:
        regraft.load(model := kind(expected.config), tmp_path)
    for name, tensor in model.state_dict().items():
        assert name in report["missing_keys"] or tensor.equal(expected.state_dict()[name])
    for phrase, keys in (("left out", "unexpected_keys"), ("cannot be found", "missing_keys")):
        assert any(phrase in str(warning.message) for warning in told) == bool(report[keys])


def test_what_a_folder_lacks(tmp_path):
    base = seeded()
    base.model.save_pretrained(tmp_path)
    classifier = transformers.LlamaForSequenceClassification(base.config)
    nn.init.ones_(classifier.score.weight)
    with pytest.warns(UserWarning, match=r"score\.weight cannot be found, and will stay unchanged"):
        regraft.load(classifier, tmp_path)
    assert classifier.score.weight.eq(1).all()
    with torch.device("meta"):
        classifier = transformers.LlamaForSequenceClassification(base.config)
        deeper, odd = models.llama(layers=3), models.llama()
        odd.gain = nn.Parameter(torch.ones(1))
    with pytest.warns(UserWarning, match=r"score\.weight cannot be found, and will be as in a new"):
        regraft.load(classifier, tmp_path)
    assert 0.005 < classifier.score.weight.std() < 0.05
    for model, message in (
        (deeper, r"layers\.2\..* cannot be found"),
        (odd, "gain is on the meta"),
    ):
        with pytest.raises(regraft.Error, match=message):
            regraft.load(model, tmp_path)
        assert all(parameter.is_meta for parameter in model.parameters())
    refuses(Pair(), tmp_path, "not this model's")
    normed = nn.Sequential(nn.BatchNorm1d(4))
    refuses(
        normed, store(tmp_path, dict(normed.named_parameters())), "0.running_mean, 0.running_var"
    )


def test_damaged_folders(tmp_path):
    store(tmp_path, {"0.weight": HALVES})
    (tmp_path / "model.safetensors").rename(part := tmp_path / "part.safetensors")
    refuses(linear(), tmp_path, "no folder with model.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": dict.fromkeys(("0.weight", "gain"), part.name)}))
    refuses(linear(), tmp_path, "the index puts gain in part.safetensors")
    part.write_bytes(b"cut short")
    refuses(linear(), tmp_path, r"part\.safetensors: error: cannot read")
    index.write_text("[1]")
    refuses(linear(), tmp_path, "no JSON object")


class WithExtraState(Pair):
    seen = torch.zeros(2)

    def get_extra_state(self):
        return self.seen.clone()

    def set_extra_state(self, state):
        self.seen = state


def test_a_modules_extra_state_comes_back(tmp_path):
    regraft.export(WithExtraState(seen=torch.ones(2)), tmp_path)
    regraft.load(model := WithExtraState(), tmp_path)
    assert model.seen.tolist() == [1, 1]


def adapted(name="default", **settings):
    usual = {"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False}
    base = models.llama(layers=1)
    base.name_or_path = None
    return peft.get_peft_model(base, peft.LoraConfig(**usual | settings), name)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target_modules": ["q_proj", "v_proj"]}, "no place for .*v_proj"),
        ({"target_modules": ["v_proj"]}, "has no .*q_proj"),
        ({"use_dora": True}, "no place for .*lora_magnitude_vector"),
        ({"modules_to_save": ["lm_head"]}, "no place for .*lm_head"),
        ({"r": 3}, "has the shape"),
        ({"lora_alpha": 32}, "lora_alpha=32, and the model's has 8"),
        ({"use_rslora": True}, "use_rslora=True"),
        ({"alpha_pattern": {"q_proj": 1}}, "alpha_pattern"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
    ],
)
def test_another_adapter_is_refused(tmp_path, settings, message):
    adapted(**settings).save_pretrained(tmp_path)
    refuses(adapted(), tmp_path, message)


def test_adapters_that_fit(tmp_path):
    torch.manual_seed(0)
    source = adapted(lora_dropout=0.1, target_modules=".*q_proj")
    source.add_adapter(
        "second", peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    )
    source.save_pretrained(tmp_path, save_embedding_layers=True)
    model = adapted(init_lora_weights=True)
    model.add_adapter("second", peft.LoraConfig(target_modules=["v_proj"]))
    model.set_adapter("second")
    regraft.load(model, tmp_path)
    for name, tensor in model.state_dict().items():
        assert tensor.equal(source.state_dict()[name]) or not ("lora_" in name or "embed" in name)

    regraft.export(source := adapted("mine"), tmp_path / "named")
    for model, folder in ((adapted("mine"), "named"), (adapted("other"), "named/mine")):
        regraft.load(model, tmp_path / folder)
        for ours, theirs in zip(model.parameters(), source.parameters(), strict=True):
            assert ours.equal(theirs) or not ours.requires_grad


def test_an_adapter_beside_its_base_model(tmp_path):
    (source := adapted()).save_pretrained(tmp_path)
    expected = {key: tensor.clone() for key, tensor in source.state_dict().items()}
    with torch.device("meta"):
        model = adapted()
    with pytest.raises(regraft.Error, match="load the base model first"):
        regraft.load(model, tmp_path)
    (base := source.unload()).save_pretrained(tmp_path)
    regraft.load(model, tmp_path)
    torch.testing.assert_close(model.state_dict(), expected)
    refuses(plain := models.llama(layers=1), tmp_path, "there is an adapter")
    regraft.load(plain, tmp_path, ignore=["base_model.*"])
    assert_same_weights(plain, base, 0)


@pytest.mark.parametrize("model_type", ["mixtral", "qwen2_moe"])
def test_experts_that_are_stored_one_by_one_are_stacked(model_type, tmp_path):
    saved, model = models.tiny(model_type), models.tiny(model_type)
    saved.save_pretrained(tmp_path)
    with pytest.raises(regraft.Error, match=r"experts\.2\.\w+\.weight cannot be found, though"):
        regraft.load(model, tmp_path, ignore=["*.1.*.experts.2.*"])
    regraft.load(model, tmp_path)
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), atol=0, rtol=0)
