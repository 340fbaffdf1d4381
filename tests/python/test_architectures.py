"""Many kinds of model train as one process does."""

import copy

import peft
import pytest
import torch
import transformers as hf
from torch import nn

import regraft
from conftest import slow
from models import VOCABULARY, llama
from ranks import on_ranks, train_like_one_process

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 24}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = SIZES | {"num_key_value_heads": 1, "use_cache": False, "pad_token_id": 0}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def tokens(model, generator):
    ids = torch.randint(3, VOCABULARY, (2, 6), generator=generator)
    return model(input_ids=ids, labels=ids).loss


def pixels(model, generator):
    images = torch.randn(4, 3, 8, 8, generator=generator)
    return model(pixel_values=images, labels=torch.tensor([0, 1, 1, 0])).loss


def sequence(model, generator):
    x = torch.randn(3, 2, 8, generator=generator)
    y = model(x, x.sin()) if isinstance(model, nn.Transformer) else model(x)
    return (y[0] if isinstance(y, tuple) else y).sin().mean()


def bart():
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sides.items()}
    return hf.BartForConditionalGeneration(
        hf.BartConfig(vocab_size=VOCABULARY, d_model=16, dropout=0.0, **sizes)
    )


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config)


def experts(dtype=torch.float32):
    sizes = {"moe_intermediate_size": 8, "num_experts": 4, "num_experts_per_tok": 2}
    config = hf.Qwen3MoeConfig(**DECODER | sizes, output_router_logits=True)
    return hf.Qwen3MoeForCausalLM(config).to(dtype)


def checkpointed_lora():
    """As trainers prepare it: the embedding's result is made to need a gradient."""
    model = llama()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.enable_input_require_grads()
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False)).train()


def layers():
    return nn.Sequential(
        nn.Conv1d(2, 4, 3, padding=1),
        nn.GroupNorm(2, 4),
        nn.PReLU(4),
        nn.ConvTranspose1d(4, 2, 1),
        nn.LayerNorm(8),
        nn.RMSNorm(8),
    )


MODELS = {
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZES, **NO_DROPOUT)), tokens),
    "t5": (t5, tokens),
    "bart": (bart, tokens),
    "mistral": (lambda: hf.MistralForCausalLM(hf.MistralConfig(**DECODER)), tokens),
    "qwen2": (lambda: hf.Qwen2ForCausalLM(hf.Qwen2Config(**DECODER)), tokens),
    "gemma2": (lambda: hf.Gemma2ForCausalLM(hf.Gemma2Config(head_dim=8, **DECODER)), tokens),
    "mixtral": (
        lambda: hf.MixtralForCausalLM(hf.MixtralConfig(num_local_experts=3, **DECODER)),
        tokens,
    ),
    "experts": (experts, tokens),
    "opt": (lambda: hf.OPTForCausalLM(hf.OPTConfig(ffn_dim=24, dropout=0.0, **SIZES)), tokens),
    "mamba": (lambda: hf.MambaForCausalLM(hf.MambaConfig(use_cache=False, **SIZES)), tokens),
    "lora": (checkpointed_lora, tokens),
    "vit": (
        lambda: hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, **SIZES)),
        pixels,
    ),
    "convnext": (
        lambda: hf.ConvNextForImageClassification(
            hf.ConvNextConfig(patch_size=2, num_stages=2, hidden_sizes=[4, 8], depths=[1, 1])
        ),
        pixels,
    ),
    "layers": (layers, sequence),
    "lstm": (lambda: nn.Sequential(nn.Linear(8, 8), nn.LSTM(8, 5)), sequence),
    "transformer": (lambda: nn.Transformer(8, 2, 1, 1, 12, 0.0), sequence),
}
QUICK = ("bert", "experts", "opt", "mamba", "lora", "layers", "lstm")


def train(name):
    model = train_like_one_process(*MODELS[name], ["zero3", "schedule"])
    told = regraft.report(model)
    if name == "lstm":  # which Dynamo does not trace
        assert "LSTM" in told.uncompiled[0]
    else:
        assert (told.uncompiled, len(told.compiles)) == ([], 1), told
        assert "comm.reduce_scatter" in told.graphs[0]


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in MODELS])
def test_it_trains_like_one_process(name):
    on_ranks(2, train, name)


@pytest.mark.parametrize("narrow", [slow("weights"), "autocast"])
def test_experts_in_bf16(narrow):
    torch.manual_seed(0)
    plain = experts(torch.bfloat16 if narrow == "weights" else torch.float32)
    model, found = regraft.compile(copy.deepcopy(plain), ["fuse"]), []
    for each in (model, plain):
        with torch.autocast("cpu", enabled=narrow == "autocast"):
            loss = tokens(each, torch.Generator().manual_seed(0))
        found.append([loss, *torch.autograd.grad(loss, list(each.parameters()))])
    torch.testing.assert_close(*found, atol=5e-3, rtol=2e-2)
    assert not regraft.report(model).uncompiled


@pytest.mark.parametrize("checkpointed", [False, slow(True)])
def test_a_model_that_computes_with_its_mask_gets_none_where_the_plain_one_does(checkpointed):
    """With none, this one attends to the future."""
    torch.manual_seed(0)
    plain = hf.DogeForCausalLM(hf.DogeConfig(**DECODER))
    if checkpointed:
        plain.gradient_checkpointing_enable()
    model, ids = regraft.compile(copy.deepcopy(plain), []), torch.randint(3, VOCABULARY, (2, 6))
    for mask in (torch.ones_like(ids), torch.ones_like(ids).triu(), *[None] * checkpointed):
        torch.testing.assert_close(*(m(ids, attention_mask=mask).logits for m in (model, plain)))
