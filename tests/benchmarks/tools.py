"""TRL's trainers and `generate` on two ranks, with regraft and with FSDP2."""

import copy
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from systems import SETS, llama
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from training import has_bf16_instructions

import regraft

STEPS, SKIPPED_STEPS, CALLS, TOKENS = 13, 3, 7, 32


def shard(model, blocks):
    for part in (*blocks, model):
        fully_shard(part, mesh=dist.init_device_mesh("cpu", (2,)))
    register_fsdp_forward_method(model, "generate")
    return model


def generation(_):
    plain = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    theirs, ours = copy.deepcopy(plain), regraft.compile(copy.deepcopy(plain), SETS)
    models = {"plain": plain, "FSDP2": shard(theirs, theirs.transformer.h), "regraft": ours}
    prompt, seconds = torch.arange(16).view(2, 8) + 100, {name: [] for name in models}
    settings = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "do_sample": False}
    plain.generate(prompt, **settings)
    for _ in range(1 + CALLS):
        texts = []
        for name, model in models.items():
            dist.barrier()
            start = time.perf_counter()
            texts.append(model.generate(prompt, **settings).tolist())
            seconds[name].append(time.perf_counter() - start)
        if any(text != texts[0] for text in texts):
            raise SystemExit("the systems generate different texts")
    yield f"\n| {TOKENS} tokens | The first call, s | A later one, s |\n|---|---|---|"
    for name, (first, *later) in seconds.items():
        yield f"| {name} | {first:.2f} | {statistics.median(later):.2f} |"


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.ends, self.graphs = [], []

    def on_step_end(self, *_, **__):
        self.ends.append(time.perf_counter())
        self.graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def on_fsdp2(stock):
    """Accelerate's own FSDP needs GPUs."""

    class Sharded(stock):
        def create_accelerator_and_postprocess(self):
            super().create_accelerator_and_postprocess()
            prepare = self.accelerator.prepare_model

            def prepare_model(model, **_):
                if model is not self.model:
                    shard(model, model.model.layers)
                return prepare(model, device_placement=False, evaluation_mode=True)

            self.accelerator.prepare_model = prepare_model
            shard(self.model, self.model.model.layers)

    return Sharded


def trl_steps(folder):
    import datasets
    import trl

    datasets.disable_progress_bars()
    if dist.get_rank() == 0:
        llama(256, 704, 4).save_pretrained(folder / "model")
    dist.barrier()
    texts = ["a rule says what to change " * (1 + i % 3) for i in range(200)]
    jobs = {
        "SFT": ({"text": texts}, {}, {}),
        "DPO": ({"prompt": ["Say:"] * 200, "chosen": texts, "rejected": texts[::-1]}, {}, {}),
        "GRPO": (
            {"prompt": texts},
            {
                "max_completion_length": TOKENS,
                "generation_kwargs": {"suppress_tokens": [*range(384, 8000)]},
            },
            {"reward_funcs": lambda completions, **_: [float(len(c)) for c in completions]},
        ),
    }
    yield "\n| Step, ms | FSDP2 | regraft | Compiles after the second step |\n|---|---|---|---|"
    for name, (columns, settings, named) in jobs.items():
        settings |= {"bf16": bool(has_bf16_instructions()), "per_device_train_batch_size": 4}
        stock, medians = getattr(trl, f"{name}Trainer"), []
        for kind in (on_fsdp2(stock), type("Ours", (regraft.Trainer, stock), {})):
            config = getattr(trl, f"{name}Config")
            trainer = kind(
                str(folder / "model"),
                args=config(
                    str(folder), use_cpu=True, max_steps=STEPS, save_strategy="no", **settings
                ),
                train_dataset=datasets.Dataset.from_dict(columns),
                processing_class=transformers.ByT5Tokenizer(),
                callbacks=[clock := Clock()],
                **named,
            )
            trainer.remove_callback(transformers.ProgressCallback)
            trainer.train()
            medians.append(
                statistics.median(
                    torch.tensor(clock.ends, dtype=float).diff().tolist()[SKIPPED_STEPS - 1 :]
                )
            )
        theirs, ours = (1e3 * each for each in medians)
        late = clock.graphs[-1] - clock.graphs[1]
        yield f"| {name} | {theirs:,.0f} | {ours:,.0f} ({ours / theirs:.2f}) | {late} |"


def rank_main(rank, folder, part):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for line in {"trl": trl_steps, "generation": generation}[part](folder):
        if rank == 0:
            print(line, flush=True)
    dist.barrier()
    dist.destroy_process_group()


def report(part):
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    variables |= {"MASTER_ADDR": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run([sys.executable, __file__, part], check=True, env=os.environ | variables)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        given = Path(scratch), sys.argv[1]
        torch.multiprocessing.start_processes(rank_main, given, 2, start_method="fork")
