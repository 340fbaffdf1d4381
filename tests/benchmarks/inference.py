"""Models that are only run: the inference set beside eager PyTorch, in turns and in one process."""

import copy
import statistics
import time

import torch
import transformers

import regraft

ROUNDS, TOKENS, PROMPT = 15, 16, 64
# The width, the MLP's width, the layers, the heads of queries and of keys, and the vocabulary.
LLAMAS = {
    "small Llama": (256, 688, 4, 8, 4, 2048),
    "Llama of SmolLM2-135M's size": (576, 1536, 30, 9, 3, 49152),
}


def resnet_18():
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
    config = transformers.ResNetConfig(layer_type="basic", **sizes)
    return transformers.ResNetForImageClassification(config)


def llama(width, inner, layers, heads, key_heads, vocabulary):
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        vocab_size=vocabulary,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


def timed(function, *arguments, **named):
    start = time.perf_counter()
    result = function(*arguments, **named)
    return time.perf_counter() - start, result


def classifying(rows, size):
    images = torch.randn(rows, 3, size, size)
    return lambda model: timed(lambda: model(images).logits)


def decoding(model):
    cache, steps = model(torch.arange(PROMPT)[None]).past_key_values, []
    for token in torch.arange(TOKENS).view(-1, 1, 1):
        seconds, output = timed(model, token, past_key_values=cache)
        steps.append(seconds)
    return statistics.median(steps), output.logits


def generating(model):
    lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    wanted = {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    seconds, made = timed(model.generate, torch.arange(1, PROMPT + 1)[None], **lengths, **wanted)
    return seconds, made.logits[-1]


def compare(name, plain, tasks):
    """A task gives its seconds and its result. Its first run compiles, and does not count."""
    ours = regraft.compile(copy.deepcopy(plain.eval()), ["inference"])
    for task, run in tasks.items():
        (_, expected), (first, actual) = run(plain), timed(lambda run=run: run(ours)[1])
        error = (actual - expected).abs().max() / expected.abs().max()
        rounds = [[run(model)[0] for model in (ours, plain)] for _ in range(ROUNDS)]
        own, eager = (statistics.median(each) * 1e3 for each in zip(*rounds, strict=True))
        held = regraft.report(ours).precomputed_bytes / sum(p.nbytes for p in plain.parameters())
        figures = f"{own:,.1f} | {eager:,.1f} | {own / eager:.2f} | {error:.0e} | {held:.0%}"
        print(f"| {name} | {task} | {figures} | {first:.0f} |", flush=True)


@torch.no_grad()
def report(quick=False):
    torch.manual_seed(0)
    print(f"\nIn f32, on {torch.get_num_threads()} threads.\n")
    print(
        "| Model | Task | regraft, ms | Eager | Ratio | Error | Held, of the weights | First, s |"
    )
    print("|---" * 8 + "|")
    batches = [(1, 224), (8, 224), (1, 64)]
    tasks = {f"{rows} × {size}²": classifying(rows, size) for rows, size in batches}  # noqa: RUF001
    compare("ResNet-18", resnet_18(), tasks)
    for name, sizes in list(LLAMAS.items())[: 1 if quick else None]:
        compare(name, llama(*sizes), {"a decoding step": decoding, "`generate`": generating})
