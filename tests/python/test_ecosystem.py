"""Transformers' Trainer."""

import shutil

import pytest
import torch
import torch.distributed as dist
import transformers

import regraft
from models import VOCABULARY
from ranks import as_under_torchrun, assert_same_weights, collectives, on_ranks
from test_checkpoints import lora, seeded


def trainer(kind, folder, gpu, **named):
    ids = torch.randint(VOCABULARY, (32, 6), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in ids]
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=not gpu,
        max_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        adam_epsilon=1e-4,
        max_grad_norm=0.01,
        logging_steps=1,
        save_steps=2,
        eval_strategy="steps",
        eval_steps=2,
        disable_tqdm=True,
        ddp_backend="nccl" if gpu else "gloo",
    )
    return kind(lora(seeded()), arguments, train_dataset=data, eval_dataset=data[:6], **named)


def figures(run):
    keys = ("loss", "grad_norm", "eval_loss")
    return [float(line[key]) for line in run.state.log_history for key in keys if key in line]


def fine_tune(folder, gpu=False):
    as_under_torchrun()
    (plain := trainer(transformers.Trainer, folder / "plain", gpu)).train()
    assert isinstance(plain.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    options = {"min_shard_bytes": 150}
    (ours := trainer(regraft.Trainer, folder / "ours", gpu, options=options)).train()
    assert ours.model_wrapped is ours.model
    assert "reduce_scatter_many" in collectives(ours.model)
    assert_same_weights(ours.model, plain.model)
    assert figures(ours) == pytest.approx(figures(plain), rel=1e-4)

    dist.barrier()
    if dist.get_rank() == 0:  # as if the last save had been killed
        (folder / "ours/checkpoint-4/trainer_state.json").unlink()
        shutil.rmtree(folder / "ours/checkpoint-4/optimizer")
    dist.barrier()
    (resumed := trainer(regraft.Trainer, folder / "ours", gpu, options=options)).train(True)
    assert_same_weights(resumed.model, plain.model)


def test_the_trainer_matches_its_own_ddp_and_resumes(tmp_path):
    on_ranks(2, fine_tune, tmp_path)
