"""Small models and losses for the tests."""

import torch
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
)

VOCABULARY, WIDTH = 53, 5
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
"""For the tests that take a GPU if there is one."""


def llama(width=16, inner=29, layers=2, heads=(4, 2)):
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads[0],
        num_key_value_heads=heads[1],
        tie_word_embeddings=True,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def gpt2():
    off = dict.fromkeys(
        ("resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id", "eos_token_id"), 0
    )
    return GPT2LMHeadModel(GPT2Config(vocab_size=VOCABULARY, n_embd=16, n_layer=1, n_head=2, **off))


def tiny(model_type, layers=2, **changes):
    usual = AutoConfig.for_model(model_type)
    small = {
        "vocab_size": VOCABULARY,
        "hidden_size": 16,
        "word_embed_proj_dim": 16,
        "intermediate_size": 24,
        "ffn_dim": 24,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "head_dim": 4,
        "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 8,
        "num_experts": 4,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "pad_token_id": 0,
        "use_cache": False,
    }
    fields = usual.to_dict()
    named = {usual.attribute_map.get(key, key): value for key, value in small.items()}
    given = {key: 0.0 for key in fields if "drop" in key and isinstance(fields[key], float)}
    given |= {key: value for key, value in named.items() if key in fields}
    config = AutoConfig.for_model(model_type, **given | changes)
    return AutoModelForCausalLM.from_config(config)


def next_token(model, generator):
    """The length differs between ranks and between steps."""
    length = int(torch.randint(3, 6, (), generator=generator))
    ids = torch.randint(VOCABULARY, (2, length), generator=generator).to(device_of(model))
    return model(input_ids=ids, labels=ids).loss


def padded_tokens(model, generator):
    """The length is even, and differs between batches."""
    length = 2 * int(torch.randint(2, 5, (), generator=generator))
    ids = torch.randint(VOCABULARY, (2, length), generator=generator).to(device_of(model))
    mask = torch.ones_like(ids)
    mask[0, -1] = 0
    return model(input_ids=ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100)).loss


def device_of(model):
    return next(model.parameters()).device


class Pair(nn.Module):
    """Two layers of a width that neither two nor three ranks divide, and a given forward."""

    def __init__(self, function=lambda m, x: m.b(m.a(x).tanh()), **members):
        super().__init__()
        self.a, self.b, self.function = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


class Block(nn.Module):
    """It is long enough to be traced once for all its like."""

    def __init__(self, scale=1.0):
        super().__init__()
        self.inner, self.outer = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.scale = scale
        self.register_buffer("shift", torch.randn(WIDTH))

    def forward(self, x):
        y = self.inner(x)
        for _ in range(7):
            y = y.tanh() * self.scale + self.shift
        return x + self.outer(y)


def in_order(model, x):
    for block in model.blocks:
        x = block(x)
    return model.b(x)


def stack(function=in_order, count=3, block=Block):
    return Pair(function, blocks=nn.ModuleList(block() for _ in range(count)))


def squared(model, generator):
    output = model(torch.randn(4, WIDTH, generator=generator).to(device_of(model)))
    return sum(part.square().mean() for part in (output if isinstance(output, tuple) else [output]))
