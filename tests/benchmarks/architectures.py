"""Trains a tiny copy of each causal language model of transformers, beside the plain model."""

import copy
import logging
import multiprocessing
import os
import re
import tempfile
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
import torch.distributed as dist
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import regraft
import regraft._api  # once, before the ranks fork

VOCABULARY, MOST_PARAMETERS, SECONDS, TOLERANCE = 96, 50_000_000, 400, 1e-4
BATCHES = ((2, 7), (3, 10))
SHRUNK = {
    "vocab_size": VOCABULARY,
    "hidden_size|word_embed_proj_dim": 32,
    "intermediate_size|ffn_dim": 40,
    r"\w+_intermediate_size|\w+_lora_rank": 16,
    r"(qk_\w+_|v_)?head_dim": 8,
    "num_(attention|key_value)_heads|(num|num_local|n_routed)_experts": 4,
    "rotary_dim|sliding_window|(mamba_)?chunk_size|mamba_(n|num)_heads": 4,
    "(en|de)coder_attention_heads": 4,
    "mamba_(d_head|head_dim|d_state)|ssm_state_size": 16,
    "mamba_d_ssm": 64,
    "num_hidden_layers|num_experts_per_tok": 2,
    "(n|topk)_groups?|first_k_dense_replace|[be]os_token_id": 1,
    "pad_token_id": 0,
    "use_cache": False,
}
WHOLE, IN_PARTS, WRONG, ERROR, UNFIT = "whole", "in parts", "WRONG", "ERROR", "left out"


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""
    is_chunked: bool = False


def tiny(kind):
    """Dropout stays, as both models draw from the same seeds."""
    usual, changes = transformers.AutoConfig.for_model(kind), {}
    fields = usual.to_dict()
    for name in [*fields, *usual.attribute_map]:
        field = usual.attribute_map.get(name, name)
        is_off = name == "sliding_window" and fields.get(field) is None
        for pattern, size in SHRUNK.items():
            if re.fullmatch(pattern, name) and field in fields and not is_off:
                changes[field] = size
    config = transformers.AutoConfig.for_model(kind, **changes)
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config)


def gradients(model, ranks):
    """Of two padded batches of different shapes for each of the ranks."""
    for rank in ranks:
        for rows, length in BATCHES:
            torch.manual_seed(length + 100 * rank)
            ids = torch.randint(3, VOCABULARY, (rows, length + rank))
            mask = torch.ones_like(ids)
            mask[0, -2:] = 0
            loss = model(input_ids=ids, attention_mask=mask, labels=ids.where(mask > 0, -100)).loss
            (loss / len(ranks)).backward()
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {name: getattr(grad, "full_tensor", grad.detach)() for name, grad in found.items()}


def judge(kind, rules):
    try:
        reference = copy.deepcopy(model := tiny(kind))
        expected = gradients(reference, range(dist.get_world_size()))
        if not all(gradient.isfinite().all() for gradient in expected.values()):
            raise ValueError("its gradients are not finite")
    except Exception as error:
        return Outcome(UNFIT, repr(error))
    options = {"chunk_rows": 8} if "chunk" in rules else {}
    regraft.compile(model, rules, options={"min_shard_bytes": 0} | options)
    found = gradients(model, [dist.get_rank()])
    try:
        torch.testing.assert_close(found, expected, atol=TOLERANCE, rtol=TOLERANCE)
    except AssertionError as difference:
        return Outcome(WRONG, str(difference))
    told = regraft.report(model)
    if told.uncompiled:
        return Outcome(IN_PARTS, told.uncompiled[0])
    again = "".join(f"again, for {each.cause}" for each in told.compiles[1:])
    return Outcome(WHOLE, again, "differentiate_at_once" in told.fired)


def rank_main(rank, world, folder, kind, rules, outcomes):
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", REGRAFT_CACHE_MIB="0")
    try:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=world)
        outcomes.put(judge(kind, rules))
        dist.barrier()
    except Exception as error:
        outcomes.put(Outcome(ERROR, repr(error)))


def on_ranks(kind, world, rules):
    context, start = multiprocessing.get_context("forkserver"), time.monotonic()
    outcomes = context.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        given = world, folder, kind, rules, outcomes
        ranks = [context.Process(target=rank_main, args=(r, *given)) for r in range(world)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(max(start + SECONDS - time.monotonic(), 0))
            rank.kill()
    lost = Outcome(ERROR, f"a rank has died, or has taken more than {SECONDS} s")
    each = [lost if outcomes.empty() else outcomes.get() for _ in ranks]
    worst = min(each, key=lambda own: [WRONG, ERROR, UNFIT, IN_PARTS, WHOLE].index(own.verdict))
    detail = " ".join(worst.detail.split())[:200]
    verdict = worst.verdict + ", chunked" * worst.is_chunked
    print(f"{kind:28}{verdict:16}{time.monotonic() - start:4.0f} s  {detail}", flush=True)
    return worst


def report(kinds=(), world=2, rules=("zero3", "schedule", "fuse", "chunk")):
    multiprocessing.get_context("forkserver").set_forkserver_preload([__name__])
    with ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) // world, 1)) as pool:
        chosen = kinds or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        outcomes = list(pool.map(lambda kind: on_ranks(kind, world, rules), chosen))
    counts = Counter(own.verdict for own in outcomes)
    once = sum(own.verdict == WHOLE and not own.detail for own in outcomes)
    print(f"\nOf {len(outcomes) - counts.pop(UNFIT, 0)} that plain PyTorch trains: {dict(counts)}")
    print(f"{once} are compiled whole and once.")
    print(f"In {sum(own.is_chunked for own in outcomes)} the loss never holds its logits.")
    if counts[WRONG] or counts[ERROR]:
        raise SystemExit("some models do not train as the plain ones do")
