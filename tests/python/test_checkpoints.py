"""Exporting and loading sharded models."""

import contextlib
import copy
import os
import secrets
import shutil
import signal

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

import models
import regraft
from models import next_token
from ranks import assert_same_weights, on_ranks, start_ranks, whole
from regraft._checkpoint import export


def seeded(build=models.llama):
    torch.manual_seed(0)
    return build()


def sharded(model):
    return regraft.compile(model, ["zero3", "schedule"], options={"min_shard_bytes": 100})


def lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"]))


def export_and_load(folder):
    reference = seeded()
    reference.model.layers[0].requires_grad_(False)
    model = sharded(copy.deepcopy(reference))
    for limit, files in ((2**30, 1), (8000, 4), (12000, 3), (2**30, 1)):
        export._FILE_BYTES = limit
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


def die_in_export(folder):
    export._FILE_BYTES = 8000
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


@contextlib.contextmanager
def moments_of_death(folder):
    """Gives copies of the folder as a kill would leave it: before each change to a file in it, and
    after each file is opened for writing."""
    copies, busy = [], False

    def copy_folder():
        nonlocal busy
        if not busy:
            busy = True
            copies.append(shutil.copytree(folder, f"{folder}-{secrets.token_hex(4)}"))
            busy = False

    def watched(function):
        def call(*args, **kwargs):
            copy_folder()
            return function(*args, **kwargs)

        return call

    def watched_open(file, mode="r", *args, **kwargs):
        opened = plain_open(file, mode, *args, **kwargs)
        if "w" in mode:
            copy_folder()
        return opened

    plain_open = open
    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "unlink", "remove", "fsync"):
            patch.setattr(os, name, watched(getattr(os, name)))
        patch.setattr("builtins.open", watched_open)
        patch.setattr("io.open", watched_open)
        yield copies


def stored_weights(folder):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    regraft.load(model, folder)
    return torch.cat([parameter.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("sizes", [(4000, 4000), (4000, "1GB"), ("1GB", 4000), ("1GB", "1GB")])
def test_save_pretrained_never_leaves_a_mixture(tmp_path, sizes):
    folder = tmp_path / "out"
    models.llama(layers=1).save_pretrained(folder, max_shard_size=sizes[0])
    models.llama(layers=1).save_pretrained(folder, variant="other", max_shard_size=4000)
    earlier, variant = stored_weights(folder), set(folder.glob("*other*"))
    model = sharded(models.llama(layers=1))
    with moments_of_death(folder) as copies:
        model.save_pretrained(save_directory=folder, max_shard_size=sizes[1])
    later = torch.cat([parameter.flatten() for parameter in model.parameters()])
    found = list(map(stored_weights, copies))
    assert found[0].equal(earlier)
    assert all(weights.equal(earlier) or weights.equal(later) for weights in found)
    assert_same_weights(AutoModelForCausalLM.from_pretrained(folder), model, 0)
    assert set(folder.glob("*other*")) == variant
    held = sum(file.stat().st_size for file in set(folder.glob("*.safetensors")) - variant)
    assert held < 1.5 * later.nbytes
    assert not list(folder.glob(".*"))


def test_save_pretrained_keeps_a_model_card_and_outlives_a_failed_upload(tmp_path, monkeypatch):
    (tmp_path / "README.md").write_text("My own words")
    sharded(lora(seeded())).save_pretrained(tmp_path, True)
    assert "My own words" in (tmp_path / "README.md").read_text()
    assert "peft" in (tmp_path / "README.md").read_text()

    def create_repo(name, **others):
        raise ConnectionError(name)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("transformers.modeling_utils.create_repo", create_repo)
    with pytest.raises(ConnectionError, match=r"^mine$"):
        sharded(seeded()).save_pretrained(tmp_path / "mine", push_to_hub=True)
    assert_same_weights(AutoModelForCausalLM.from_pretrained(tmp_path / "mine"), seeded(), 0)
