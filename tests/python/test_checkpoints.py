"""Saving, exporting and loading sharded models."""

import copy
import os
import signal

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from transformers import AutoModelForCausalLM, LlamaForSequenceClassification

import models
import regraft
from models import VOCABULARY, Pair, next_token
from ranks import assert_same_weights, on_ranks, start_ranks, whole
from regraft import _export


def seeded(build=models.llama):
    torch.manual_seed(0)
    return build()


def sharded(model):
    return regraft.compile(model, ["zero3", "schedule"], options={"min_shard_bytes": 100})


def lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"]))


def train(folder, steps, load=False):
    """The losses of global batches of six, which any number of ranks shares out."""
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    model = sharded(seeded()) if world > 1 else seeded()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    if load:
        dcp.load(found := state(), checkpoint_id=folder / "saved")
        set_state_dict(
            model, optimizer, model_state_dict=found["model"], optim_state_dict=found["optimizer"]
        )
    losses = []
    for step in steps:
        ids = torch.randint(VOCABULARY, (6, 5), generator=torch.Generator().manual_seed(step))
        loss = model(input_ids=ids[rank::world], labels=ids[rank::world]).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach() / world)
    if world > 1 and not load:
        dcp.save(state(), checkpoint_id=folder / "saved")
    losses = torch.stack(losses)
    if world > 1:
        dist.all_reduce(losses)
    return losses


def resume(folder, expected):
    torch.testing.assert_close(train(folder, range(2, 5), load=True), expected, atol=1e-5, rtol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_saved_on_two_ranks_it_resumes_on_three_and_with_no_regraft(tmp_path):
    uninterrupted = train(tmp_path, range(5))
    on_ranks(2, train, tmp_path, range(2))
    on_ranks(3, resume, tmp_path, uninterrupted[2:])
    resume(tmp_path, uninterrupted[2:])


def export_and_load(folder):
    reference = seeded()
    reference.model.layers[0].requires_grad_(False)
    model = sharded(copy.deepcopy(reference))
    for limit, files in ((2**30, 1), (8000, 4), (12000, 3), (2**30, 1)):
        _export._FILE_BYTES = limit
        regraft.export(model, folder / "exported")
        assert len(list(folder.glob("exported/model*"))) >= files
        assert_same_weights(AutoModelForCausalLM.from_pretrained(folder / "exported"), reference, 0)
        with torch.device("meta"):
            empty = models.llama()
        optimizer = torch.optim.SGD(sharded(empty).parameters())
        regraft.load(empty, folder / "exported")
        assert_same_weights(empty, reference, 0)
        dist.barrier()
    assert sorted(os.listdir(folder / "exported")) == [
        "config.json",
        "generation_config.json",
        "model.safetensors",
    ]
    assert optimizer.param_groups[0]["params"][0] is empty.lm_head.weight
    torch.testing.assert_close(*(next_token(m, torch.Generator()) for m in (empty, reference)))

    model.save_pretrained(folder / "own")
    assert_same_weights(AutoModelForCausalLM.from_pretrained(folder / "own"), reference, 0)
    regraft.export(regraft.compile(seeded(), ["ddp"]), folder / "whole")
    assert (folder / "whole/model.safetensors").exists()
    (folder / "file").touch()
    with pytest.raises(regraft.Error, match="cannot write the weights"):
        regraft.export(model, folder / "file/below")


def test_export_is_for_plain_transformers_and_load_fills_a_model_on_meta(tmp_path):
    on_ranks(3, export_and_load, tmp_path)


def adapters(folder):
    with torch.device("meta"):
        model = lora(models.llama())
    regraft.load(sharded(model), folder / "base")
    base = AutoModelForCausalLM.from_pretrained(folder / "base")
    torch.testing.assert_close(*(next_token(m, torch.Generator()) for m in (model, base)))
    next_token(model, torch.Generator()).backward()
    torch.optim.SGD(model.parameters(), 1.0).step()

    regraft.export(model, folder / "adapter")
    model.save_pretrained(folder / "own")
    exported, own = (
        safetensors.torch.load_file(folder / f"{n}/adapter_model.safetensors")
        for n in ("adapter", "own")
    )
    torch.testing.assert_close(exported, own)
    assert all("lora_" in name and tensor.any() for name, tensor in exported.items())
    plain = peft.PeftModel.from_pretrained(base, folder / "adapter")
    assert_same_weights(model, plain, 0)
    again = sharded(lora(seeded()))
    regraft.load(again, folder / "adapter")
    assert_same_weights(again, plain, 0)


def test_adapters_are_initialised_exported_alone_and_loaded(tmp_path):
    seeded().save_pretrained(tmp_path / "base")
    on_ranks(2, adapters, tmp_path)


def test_what_a_checkpoint_lacks_or_does_not_fit(tmp_path):
    base = seeded()
    base.model.save_pretrained(tmp_path)
    with torch.device("meta"):
        classifier = LlamaForSequenceClassification(base.config)
        deeper, wider, odd = models.llama(layers=3), models.llama(inner=30), models.llama()
        odd.gain = nn.Parameter(torch.ones(1))
    with pytest.warns(UserWarning, match=r"score\.weight cannot be found"):
        regraft.load(classifier, tmp_path)
    assert 0.005 < classifier.score.weight.std() < 0.05
    for model, message in (
        (deeper, r"layers\.2\..* cannot be found"),
        (wider, r"\[29, 16\] there"),
        (Pair(), "not this model's"),
    ):
        with pytest.raises(regraft.Error, match=message):
            regraft.load(model, tmp_path)
    with (
        pytest.raises(regraft.Error, match="gain is on the meta device"),
        pytest.warns(UserWarning),
    ):
        regraft.load(odd, tmp_path)
    assert all(
        parameter.is_meta for model in (deeper, wider, odd) for parameter in model.parameters()
    )
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(regraft.Error, match=r"model\.safetensors: error: cannot read"):
        regraft.load(base, tmp_path)


def die_in_export(folder):
    _export._FILE_BYTES = 8000
    regraft.export(model := sharded(seeded()), folder)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    assert not whole(model.lm_head.weight).any()
    save = safetensors.torch.save_file
    safetensors.torch.save_file = lambda *given: (
        save(*given),
        os.kill(os.getpid(), signal.SIGKILL),
    )
    regraft.export(model, folder)


def test_an_export_that_is_killed_leaves_the_earlier_one(tmp_path):
    first, second = start_ranks(2, tmp_path, die_in_export, tmp_path / "out").processes
    first.join(100)
    second.join(100)
    assert (first.exitcode, second.exitcode) == (-signal.SIGKILL, 1)
    assert_same_weights(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), seeded(), 0)
