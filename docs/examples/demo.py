"""Captures a small Llama, shows what zero3 does to it, and trains it on two ranks."""

import os
import subprocess
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import regraft

RANKS, STEPS = 2, 5


def small_llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=512,
        hidden_size=128,
        intermediate_size=352,
        num_hidden_layers=2,
        num_attention_heads=4,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def batch(rank):
    return torch.randint(512, (4, 32), generator=torch.Generator().manual_seed(rank))


def train(model, ids):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    losses = []
    for _ in range(STEPS):
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def show_diff():
    graph = regraft.capture(small_llama(), input_ids=batch(0), labels=batch(0))
    command = ["regraft", "rewrite", "-", "-r", "zero3", "-D", f"world={RANKS}", "--diff"]
    diff = subprocess.run(
        command, input=graph, stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    print(f"Captured a training step of {len(graph.splitlines())} lines.")
    print(f"$ {' '.join(command)}    (only the lines about lm_head.weight)")
    for line in diff.splitlines():
        if "lm_head" in line:
            print(line.partition(" {")[0].replace("%lm_head_weight", "%w"))


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    model = regraft.compile(small_llama(), rules=["zero3"])
    losses = train(model, batch(rank))
    held = sum(parameter.to_local().nbytes for parameter in model.parameters())
    torch.save((losses, held), Path(folder, str(rank)))
    dist.barrier()
    dist.destroy_process_group()


def main():
    show_diff()
    print(f"\nTraining on {RANKS} ranks, and on one process with both batches...", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (folder,), nprocs=RANKS)
        losses, held = zip(*(torch.load(Path(folder, str(r))) for r in range(RANKS)), strict=True)
    sharded = torch.stack(losses).mean(0)
    model = small_llama()
    alone = train(model, torch.cat([batch(rank) for rank in range(RANKS)]))

    print(f"\nstep  {RANKS} ranks   one process")
    for step in range(STEPS):
        print(f"{step:4}  {sharded[step]:.6f}  {alone[step]:.6f}")
    print("\nparameter bytes")
    print(f"one process  {sum(parameter.nbytes for parameter in model.parameters()):,}")
    for rank, count in enumerate(held):
        print(f"rank {rank}       {count:,}")
    torch.testing.assert_close(sharded, alone, atol=1e-4, rtol=0)


if __name__ == "__main__":
    main()
