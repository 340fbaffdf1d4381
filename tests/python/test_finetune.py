"""docs/examples/finetune.py on two ranks, which share the GPU if there is only one."""

import re
import subprocess
import sys

import huggingface_hub
import pytest
import tokenizers
import torch
import transformers

import models
from conftest import ROOT

SCRIPT = ROOT / "docs/examples/finetune.py"
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = """A rule file says what to change, and the engine decides whether that is safe.
Each rank keeps a share of every weight.

It gathers the whole weight just before a layer needs it.
Backward gathers it again.
A rank receives only its own share of the gradient, and the optimizer never notices.
"""
TORCHRUN = [
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"),
    *("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--no-python", "sh", "-c"),
    # NCCL lets ranks share a GPU only if each takes itself for another host.
    "NCCL_HOSTID=rank$RANK NCCL_NET=Socket " * (torch.cuda.device_count() == 1) + 'exec "$@"',
    "sh",
]


def finetune(launcher, model, folder, *words):
    """Each step's loss, and the text that it generated."""
    (text := folder.with_suffix(".txt")).write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    words = [sys.executable, SCRIPT, model, text, "--output", folder, "--batch=4", *words]
    done = subprocess.run(
        [*launcher, *map(str, words)], capture_output=True, text=True, timeout=1800
    )
    assert done.returncode == 0, done.stderr
    losses = re.findall(r"^step (\d+) loss (\S+)$", done.stdout, re.MULTILINE)
    (generated,) = re.findall(r"^generated: (.*)", done.stdout, re.MULTILINE)
    return {int(step): float(loss) for step, loss in losses}, generated


def follows_one_process(model, folder, *words):
    expected, _ = finetune([], model, folder / "plain", "--steps=5", "--plain", *words)
    first, _ = finetune(TORCHRUN, model, folder / "tuned", "--steps=3", *words)
    resumed, generated = finetune(TORCHRUN, model, folder / "tuned", "--steps=5", *words)
    print(expected, first | resumed, generated, sep="\n")
    assert list(resumed) == [4, 5]
    assert first | resumed == pytest.approx(expected, abs=0.03)
    assert expected[5] < expected[1] - 0.3
    assert generated.startswith("A rule file")


@pytest.mark.slow
def test_a_small_model_from_a_folder(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = tokenizers.trainers.WordLevelTrainer(
        vocab_size=models.VOCABULARY, special_tokens=["?", "<end>"]
    )
    words.train_from_iterator([TEXT], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    torch.manual_seed(0)
    for part in (tokenizer, models.llama(width=64, inner=72, layers=1)):
        part.save_pretrained(tmp_path / "model")
    follows_one_process(tmp_path / "model", tmp_path, "--learning-rate=0.005")
    weights = (tmp_path / "plain/model.safetensors").read_bytes()
    assert finetune([], tmp_path / "model", tmp_path / "plain", "--steps=5", "--plain")[0] == {}
    assert (tmp_path / "plain/model.safetensors").read_bytes() == weights


@pytest.mark.slow
def test_a_pretrained_model(tmp_path):
    model = ROOT / ".gpu/model"
    if not model.is_dir():
        try:
            huggingface_hub.hf_hub_download(model := PRETRAINED, "model.safetensors")
        except Exception as error:
            pytest.skip(f"the pretrained model cannot be downloaded: {error}")
    follows_one_process(model, tmp_path)
