"""Fine-tunes the pretrained distilgpt2 with ZeRO-3.

torchrun --nproc-per-node 2 docs/examples/finetune_gpt2.py
python docs/examples/finetune_gpt2.py     # one plain process on the same batches, to compare
"""

import os

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import regraft

MODEL = "distilbert/distilgpt2"
STEPS, BATCH, LENGTH = 5, 4, 16
TEXT = """A rule file says what to change, and the engine decides whether the change is safe. Each
rank keeps a share of every weight. It gathers the whole weight just before a layer needs it, and
frees it right after. In the backward pass it gathers the weight again, and receives only its own
share of the gradient. The optimizer never notices, because it only sees the shares. """


def main():
    distributed = "RANK" in os.environ
    if distributed:
        dist.init_process_group("gloo")
    rank, world = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)

    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT * 8, return_tensors="pt").input_ids[0]
    batches = tokens[: STEPS * BATCH * LENGTH].view(STEPS, BATCH, LENGTH)
    # Dropout is off only so that the two ways of running give the same losses.
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, use_cache=False
    ).train()

    if distributed:
        regraft.compile(model, rules=["zero3"])  # the one line that shards the model
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

    for step, batch in enumerate(batches):
        ids = batch.chunk(world)[rank]
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        mean = loss.detach() / world
        if distributed:
            dist.all_reduce(mean)
        if rank == 0:
            print(f"step {step} loss {mean.item():.6f}", flush=True)

    if distributed:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
