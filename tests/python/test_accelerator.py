"""`regraft.Accelerator` beside the stock one on DDP, and the wrong ways to combine libraries."""

import copy
import os

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import regraft
from conftest import slow
from models import VOCABULARY, Pair, llama, squared
from ranks import SHARD_ALL, as_under_torchrun, assert_same, compiled, on_ranks

IDS = torch.randint(VOCABULARY, (32, 6), generator=torch.Generator().manual_seed(0))


class Job:
    """Each step takes eight rows in all."""

    def __init__(self, kind, sharing=1, **named):
        as_under_torchrun()
        self.accelerator = kind(cpu=True, gradient_accumulation_steps=2, **named)
        torch.manual_seed(0)
        model, batches = llama(layers=1), dist.get_world_size() // sharing
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5 ** (1 / batches))
        self.data, self.model, self.optimizer, self.scheduler = self.accelerator.prepare(
            DataLoader(IDS, 4 // batches), model, optimizer, scheduler
        )

    def train(self):
        accelerator, seen = self.accelerator, []
        for ids in self.data:
            with accelerator.accumulate(self.model):
                accelerator.backward(loss := self.model(input_ids=ids, labels=ids).loss)
                if accelerator.sync_gradients:
                    seen.append(accelerator.clip_grad_norm_(self.model.parameters(), 0.1))
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
            seen += [accelerator.reduce(loss.detach(), "mean"), accelerator.gather_for_metrics(ids)]
        return seen, accelerator.get_state_dict(self.model)


def train_and_save(folder, precision):
    stock = Job(accelerate.Accelerator, mixed_precision=precision)
    ours = Job(regraft.Accelerator, mixed_precision=precision, options=SHARD_ALL)
    assert isinstance(stock.model, DistributedDataParallel)
    assert ours.accelerator.unwrap_model(ours.model) is ours.model
    seen, weights = ours.train()
    assert_same((seen, weights), stock.train(), 1e-5 if precision == "no" else 2e-2)
    assert {type(t) for t in [*seen, *weights.values()]} == {torch.Tensor}
    assert not regraft.report(ours.model).uncompiled
    (folder / "notes.txt").write_text("the user's")
    ours.accelerator.save_state(folder)
    later = ours.train()
    ours.accelerator.load_state(folder)
    assert_same(ours.train(), later, 0)
    torch.save(later[1], folder / "later.pt" if dist.get_rank() == 0 else os.devnull)


def resume(folder):
    job = Job(regraft.Accelerator)
    job.accelerator.load_state(folder)
    job.scheduler.scheduler.gamma = 0.5
    assert_same(job.train()[1], torch.load(folder / "later.pt"))
    assert (folder / "notes.txt").exists()


def test_it_trains_as_the_stock_one_does_and_resumes_on_one_rank(tmp_path):
    on_ranks(2, train_and_save, tmp_path, "no")
    on_ranks(1, resume, tmp_path)


@pytest.mark.slow
def test_mixed_precision(tmp_path):
    on_ranks(2, train_and_save, tmp_path, "bf16")


def share_batches(axes):
    mesh = dist.init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))
    ours = Job(regraft.Accelerator, 2, rules=["tensor_parallel", "zero3"], mesh=mesh)
    assert_same(ours.train(), Job(accelerate.Accelerator).train())
    names = ours.accelerator.gather_for_metrics([f"rank {dist.get_rank()}"])
    assert len(names) == dist.get_world_size() // 2


@pytest.mark.parametrize("axes", [{"tp": 2}, slow({"tp": 2, "dp_shard": 2})])
def test_ranks_that_share_a_batch_get_it_alike_and_count_it_once(axes):
    on_ranks(2 * len(axes), share_batches, axes)


class Fragile:
    breaks = False

    def state_dict(self):
        if self.breaks:
            raise OSError("the disk is full")
        return {}

    def load_state_dict(self, _):
        pass


def keep_checkpoints(folder):
    as_under_torchrun()
    project = accelerate.utils.ProjectConfiguration(str(folder), None, True, total_limit=1)
    accelerator = regraft.Accelerator(cpu=True, options=SHARD_ALL, project_config=project)
    model = accelerator.prepare(Pair())
    accelerator.register_for_checkpointing(fragile := Fragile())
    with pytest.raises(regraft.Error, match="no such folder"):
        accelerator.load_state()
    for value in (1, 2, 3):
        torch.nn.init.constant_(model.a.weight, value)
        fragile.breaks = value == 3 and dist.get_rank() == 0
        if value < 3:
            accelerator.save_state()
    with pytest.raises((OSError, regraft.Error), match="the disk is full"):
        accelerator.save_state()
    project.iteration = 0
    accelerator.load_state()
    assert (model.a.weight == 2).all() and project.iteration == 2
    assert not (folder / "checkpoints/checkpoint_0").exists()


def test_a_save_that_fails_leaves_the_last_checkpoint(tmp_path):
    on_ranks(2, keep_checkpoints, tmp_path)


def hooks_and_damage(folder):
    as_under_torchrun()
    accelerator = regraft.Accelerator(cpu=True, options=SHARD_ALL)
    first, second = accelerator.prepare(Pair(), torch.compile(Pair()))
    accelerator.save({"model": first.state_dict()}, folder / "best.pt")
    accelerator.save_state(folder)
    assert_same(torch.load(folder / "best.pt")["model"], first.state_dict(), 0)
    for model in (first, second):
        torch.nn.init.ones_(model.a.weight)
    accelerator.register_load_state_pre_hook(lambda models, _: models.pop())
    accelerator.load_state(folder)
    assert not (first.a.weight == 1).any() and (second.a.weight == 1).all()
    accelerator.register_save_state_pre_hook(lambda _, weights, __: weights[0].pop("a.bias"))
    with pytest.raises(regraft.Error, match="changed the weights"):
        accelerator.save_state(folder)
    torch.nn.init.ones_(first.a.weight)
    (folder / "regraft/random_states_1.pkl").write_bytes(b"cut")
    with pytest.raises(regraft.Error, match=r"random_states_1\.pkl: error: it is missing or dam"):
        accelerator.load_state(folder)
    assert (first.a.weight == 1).all()
    squared(second, torch.Generator()).backward()


def test_hooks_take_effect_and_damage_changes_nothing(tmp_path):
    on_ranks(2, hooks_and_damage, tmp_path)


def wrong_ways(folder):
    as_under_torchrun()
    model, stock = compiled(Pair()), accelerate.Accelerator(cpu=True)
    before = copy.deepcopy(model.state_dict())
    arguments = transformers.TrainingArguments(str(folder), use_cpu=True, report_to="none")

    def left_out(accelerator):
        optimizer = accelerator.prepare(torch.optim.SGD(model.parameters(), 0.1))
        accelerator.backward(squared(model, torch.Generator()))
        optimizer.step()

    ways = {
        "train the model itself": lambda: DistributedDataParallel(model),
        "already averages": lambda: DistributedDataParallel(torch.nn.Sequential(model)),
        "fully_shard is given": lambda: fully_shard(model),
        "as the set zero3 shards": lambda: fully_shard(model.a),
        "regraft.Accelerator": lambda: stock.prepare(model),
        "regraft.Trainer": transformers.Trainer(model, arguments, None, [{"x": [1.0]}] * 4).train,
        "save_state would lose": lambda: left_out(stock),
        "prepare the model too": lambda: left_out(regraft.Accelerator(cpu=True)),
        "leave the wrapper out": lambda: regraft.compile(DistributedDataParallel(Pair())),
        "its part 0: leave": lambda: regraft.compile(torch.nn.Sequential(fully_shard(Pair()))),
    }
    for remedy, way in ways.items():
        with pytest.raises(regraft.Error, match=remedy):
            way()
        assert_same(model.state_dict(), before, 0)
    squared(model, torch.Generator()).backward()


def test_each_wrong_way_tells_the_right_one(tmp_path):
    on_ranks(2, wrong_ways, tmp_path)
