"""A job that is saved, killed and resumed goes on as one that never stopped."""

import copy
import os
import shutil
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import models
import regraft
from models import VOCABULARY, WIDTH, Pair
from ranks import SHARD_ALL, as_under_torchrun, assert_same_weights, on_ranks
from regraft._checkpoint import drafts
from test_checkpoints import moments_of_death, seeded

RELEASED = Path(__file__).parent / "released"

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def job(kind=torch.optim.NAdam, device="cpu", width=WIDTH):
    """`late` has its first gradient in step 3."""
    torch.manual_seed(0)
    with torch.device(device):
        model = Pair(late=nn.Linear(width, width), gain=nn.Parameter(torch.tensor(1.5)))
        model.register_buffer("steps", torch.zeros(()))
    if dist.is_initialized():
        regraft.compile(model, ["zero3"], options=SHARD_ALL)
    return model, kind(model.parameters(), 0.01, weight_decay=0.1)


@torch.compiler.set_stance("force_eager")  # tracing would take most of the tests' time
def train(model, optimizer, steps):
    """On batches of six, which any number of ranks shares out."""
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    model.function = lambda m, x: m.gain * m.b(m.a(x).tanh())
    for step in steps:
        x = torch.randn(6, WIDTH, generator=torch.Generator().manual_seed(step))[rank::world]
        y = model(x)
        (model.late(y) if step >= 3 else y).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] *= 0.9
        model.steps += 1
    return model


def save_twice(folder):
    regraft.save_checkpoint(*(running := job()), folder / "start", 0)
    assert not running[1].state
    train(*running, range(2))
    regraft.save_checkpoint(*running, folder / "later", 2)
    (folder / "file").touch()
    with pytest.raises(regraft.Error, match="cannot write the checkpoint"):
        regraft.save_checkpoint(*running, folder / "file/below")
    with pytest.raises(regraft.Error, match="give all ranks the same folder"):
        regraft.save_checkpoint(*running, folder / f"of-rank-{dist.get_rank()}")


def resume_both(folder, expected):
    for name, device in (("start", "cpu"), ("later", "meta")):
        done = regraft.load_checkpoint(*(running := job(device=device)), folder / name)
        assert_same_weights(train(*running, range(done, 5)), expected, 1e-5)
        assert running[0].steps == 5


def test_saved_on_two_ranks_it_resumes_on_three_and_on_one(tmp_path):
    unbroken = train(*job(), range(5))
    unbroken.function = None
    on_ranks(2, save_twice, tmp_path)
    on_ranks(3, resume_both, tmp_path, unbroken)
    resume_both(tmp_path, unbroken)


def test_pytorchs_own_functions_read_and_write_the_format(tmp_path):
    def state(running):
        return dict(zip(("model", "optimizer"), get_state_dict(*running), strict=True))

    unbroken = train(*job(), range(6))
    train(*(first := job()), range(4))
    dcp.save(state(first), checkpoint_id=tmp_path)
    second = job()
    assert regraft.load_checkpoint(*second, tmp_path) is None
    train(*second, [4])
    regraft.save_checkpoint(*second, tmp_path)
    assert len(os.listdir(tmp_path)) == 2
    dcp.load(found := state(third := job()), checkpoint_id=tmp_path)
    set_state_dict(*third, model_state_dict=found["model"], optim_state_dict=found["optimizer"])
    assert_same_weights(train(*third, [5]), unbroken, 0)


def test_a_save_that_is_killed_leaves_the_earlier_checkpoint(tmp_path):
    folder, running = tmp_path / "saved", job()
    states = [copy.deepcopy(train(*running, [3]).state_dict())]
    regraft.save_checkpoint(*running, folder, {"saves": 1})
    (folder / "notes.txt").touch()
    states.append(train(*running, [4]).state_dict())
    with moments_of_death(folder) as copies:
        regraft.save_checkpoint(*running, folder, {"saves": 2})
    seen = []
    for left in copies:
        model, optimizer = job()
        seen.append(saves := regraft.load_checkpoint(model, optimizer, left)["saves"])
        torch.testing.assert_close(model.state_dict(), states[saves - 1], atol=0, rtol=0)
        assert optimizer.state[model.gain]["step"] == saves
    assert set(seen) == {1, 2}
    assert (folder / "notes.txt").exists()


def test_a_parameter_outside_the_model_and_a_checkpoint_of_another_job(tmp_path):
    def with_temperature(value):
        model, optimizer = job(torch.optim.SGD)
        optimizer.add_param_group({"params": [nn.Parameter(torch.tensor(value))]})
        return model, optimizer

    regraft.save_checkpoint(*with_temperature(7.0), tmp_path / "outside")
    regraft.load_checkpoint(*(running := with_temperature(1.0)), tmp_path / "outside")
    assert running[1].param_groups[1]["params"][0] == 7

    train(*(running := job(torch.optim.SGD)), [0])
    regraft.save_checkpoint(*running, tmp_path)
    other = job()[0]
    for (model, optimizer), message in (
        (job(width=2), r"late.bias is \[5\] there, but \[2\]"),
        ((Pair(), running[1]), r"gain is \[\] there, but absent"),
        (job(), "is no NAdam"),
        (with_temperature(1.0), "has 1 groups of parameters, and this one 2"),
        ((other, torch.optim.SGD(other.a.parameters())), "b.bias is in group 0 of only one"),
    ):
        with pytest.raises(regraft.Error, match=message):
            regraft.load_checkpoint(model, optimizer, tmp_path)
        assert not model.a.weight.equal(running[0].a.weight)
    os.truncate(next(tmp_path.glob("shards-*/*.distcp")), 100)
    for folder, message in ((tmp_path, "is cut short"), (tmp_path / "none", "no whole checkpoint")):
        with pytest.raises(regraft.Error, match=message):
            regraft.load_checkpoint(*running, folder)


class Rows(Pair):
    """For a Trainer. `late` has no gradient until it is woken."""

    def __init__(self):
        super().__init__(late=nn.Linear(WIDTH, WIDTH), is_awake=False)

    @torch.compiler.disable
    def forward(self, x, labels):
        y = self.b(self.a(x).tanh())
        return {"loss": ((self.late(y) if self.is_awake else y) - labels).square().mean()}


class Waking(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, model, **others):
        model.is_awake = state.global_step >= 2


def trainer(kind, model, folder, callbacks=(), others=None, **settings):
    usual = {"max_steps": 4, "learning_rate": 0.01, "save_steps": 2, "use_cpu": True}
    arguments = transformers.TrainingArguments(
        folder, disable_tqdm=True, remove_unused_columns=False, **usual | settings
    )
    rows = torch.randn(64, 2, WIDTH, generator=torch.Generator().manual_seed(0))
    data = [{"x": x, "labels": y} for x, y in rows]
    return kind(
        model,
        arguments,
        train_dataset=data,
        eval_dataset=data[:8],
        callbacks=list(callbacks),
        **others or {},
    )


def trained(kind, model, folder, resume=None, **settings):
    (run := trainer(kind, model, folder, [Waking], **settings)).train(resume)
    return run


def test_the_trainer_resumes_a_parameter_that_had_no_gradient_yet(tmp_path):
    expected = trained(transformers.Trainer, seeded(Rows), tmp_path / "plain").model
    trained(regraft.Trainer, seeded(Rows), tmp_path)
    resumed = trained(regraft.Trainer, Rows(), tmp_path, str(tmp_path / "checkpoint-2"))
    assert_same_weights(resumed.model, expected, 1e-6)


def test_the_trainer_resumes_a_named_adapter_and_a_weight_that_trains_beside_it(tmp_path):
    def adapted():
        model = peft.get_peft_model(seeded(Rows), peft.LoraConfig(target_modules=["a"]), "mine")
        model.b.requires_grad_(True)
        return model

    expected = trained(regraft.Trainer, adapted(), tmp_path).model
    resumed = trained(regraft.Trainer, adapted(), tmp_path, str(tmp_path / "checkpoint-2"))
    assert_same_weights(resumed.model, expected, 1e-6)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_trainer_that_is_killed_leaves_the_checkpoint_of_that_name(
    tmp_path, monkeypatch, can_exchange
):
    if not can_exchange:
        monkeypatch.setattr(drafts, "_exchange", lambda *folders: False)
    folder, outcomes = tmp_path / "run", []
    short = {"max_steps": 1, "save_steps": 1, "lr_scheduler_type": "constant"}

    def resumed(left):
        run = trained(
            regraft.Trainer, Rows(), left, True, **short | {"max_steps": 2}, save_strategy="no"
        )
        return run.model.a.weight.sum().item()

    trained(regraft.Trainer, Rows(), folder, **short)
    outcomes.append(resumed(folder))
    (folder / "checkpoint-1/notes.txt").touch()
    with moments_of_death(folder) as copies:
        trained(regraft.Trainer, Rows(), folder, **short)
    outcomes.append(resumed(folder))

    def visible(left):
        files = (f for f in Path(left).glob("*checkpoint-1/**/*") if f.is_file())
        return frozenset((file.relative_to(left), file.read_bytes()) for file in files)

    assert set(map(resumed, {visible(left): left for left in copies}.values())) == set(outcomes)
    assert os.listdir(folder) == ["checkpoint-1"]
    assert (folder / "checkpoint-1/notes.txt").exists()


def test_the_trainer_keeps_the_best_and_the_last_checkpoints(tmp_path):
    settings = {
        "save_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 1,
        "save_total_limit": 2,
        "load_best_model_at_end": True,
        "metric_for_best_model": "loss",
        "greater_is_better": True,
    }
    runs = []
    for kind, folder in ((transformers.Trainer, tmp_path / "a"), (regraft.Trainer, tmp_path / "b")):
        runs.append(run := trained(kind, seeded(Rows), folder, **settings))
        state = transformers.TrainerState.load_from_json(folder / "checkpoint-4/trainer_state.json")
        assert state.best_model_checkpoint == f"{folder}/checkpoint-{run.state.best_global_step}"
    assert runs[0].state.best_global_step < 4
    assert sorted(os.listdir(tmp_path / "a")) == sorted(os.listdir(tmp_path / "b"))
    assert_same_weights(runs[0].model, runs[1].model, 1e-6)


def take_up_released(folder):
    def base(step):
        return transformers.AutoModelForCausalLM.from_pretrained(folder / f"full/checkpoint-{step}")

    as_under_torchrun()
    ids = torch.randint(VOCABULARY, (32, 6), generator=torch.Generator().manual_seed(0))
    adapter = peft.LoraConfig(r=2, target_modules=["q_proj"])
    for name, model, expected in (
        ("full", models.llama(width=8, inner=5, layers=1, heads=(2, 1)), base(4)),
        (
            "lora",
            peft.get_peft_model(base(2), adapter),
            peft.PeftModel.from_pretrained(base(2), folder / "lora/checkpoint-4"),
        ),
    ):
        arguments = transformers.TrainingArguments(
            folder / name,
            use_cpu=True,
            max_steps=4,
            per_device_train_batch_size=2,
            learning_rate=0.01,
            adam_epsilon=1e-4,
            save_strategy="no",
            disable_tqdm=True,
        )
        data = [{"input_ids": row, "labels": row} for row in ids]
        run = regraft.Trainer(model, arguments, train_dataset=data, options=SHARD_ALL)
        with torch.compiler.set_stance("force_eager"):
            run.train(True)
        assert_same_weights(model, expected)


def test_checkpoints_in_the_released_format_resume(tmp_path):
    on_ranks(2, take_up_released, shutil.copytree(RELEASED, tmp_path / "released"))
