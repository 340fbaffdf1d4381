"""Subclasses of transformers' Trainer, each beside its stock form on DDP."""

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.tensor import DTensor

import regraft
from conftest import slow
from ranks import as_under_torchrun, assert_same, assert_same_weights, on_ranks

WORDS = ["a", "rule", "says", "what", "to", "change", "and", "the", "engine", "keeps", "it", "safe"]
TEXTS = [" ".join((WORDS * 2)[i : i + 2 + i % 3]) for i in range(12)] * 3
SIZES = {"vocab_size": 384, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "pad_token_id": 0, "eos_token_id": 1}
STEPS = 4


def save_models(folder):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    t5 = hf.T5Config(vocab_size=384, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    models = {
        "llama": hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES)),
        "reward": hf.LlamaForSequenceClassification(hf.LlamaConfig(num_labels=1, **SIZES)),
        "t5": hf.T5ForConditionalGeneration(t5),
    }
    for name, model in models.items():
        model.save_pretrained(folder / name)
        hf.ByT5Tokenizer().save_pretrained(folder / name)


def job(name, folder):
    """The stock class, its configuration's, and their arguments. TRL is slow to import."""
    import datasets
    import peft
    import trl

    datasets.disable_progress_bars()
    kind, _, variant = name.partition(" ")
    named = {"model": str(folder / "llama"), "processing_class": hf.ByT5Tokenizer()}
    if "lora" in variant:
        named["peft_config"] = peft.LoraConfig(r=2, task_type="CAUSAL_LM")
    settings = {"bf16": "bf16" in variant}
    if kind == "seq2seq":
        rows = [named["processing_class"](text, text_target=text[::-1]) for text in TEXTS]
        named |= {"train_dataset": rows, "eval_dataset": rows[:6]}
        named["model"] = hf.AutoModelForSeq2SeqLM.from_pretrained(folder / "t5")
        named["data_collator"] = hf.DataCollatorForSeq2Seq(named["processing_class"])
        named["compute_metrics"] = lambda said: {"sum": said.predictions.sum(), "n": len(said[0])}
        settings |= {"predict_with_generate": True, "eval_strategy": "steps", "eval_steps": 2}
        return hf.Seq2SeqTrainer, hf.Seq2SeqTrainingArguments, settings, named
    columns = {
        "sft": {"text": TEXTS},
        "dpo": {"prompt": ["Say:"] * len(TEXTS), "chosen": TEXTS, "rejected": TEXTS[::-1]},
        "grpo": {"prompt": TEXTS},
    }
    named["train_dataset"] = datasets.Dataset.from_dict(columns[kind])
    if "padded" in variant:
        settings["pad_to_multiple_of"] = 2
    if kind == "grpo":
        named["reward_funcs"] = str(folder / "reward")
        settings |= {"num_generations": 2, "max_completion_length": 6, "beta": 0.1}
    classes = (getattr(trl, kind.upper() + ending) for ending in ("Trainer", "Config"))
    return *classes, settings, named


class Compiles(hf.TrainerCallback):
    def __init__(self):
        self.counts = []

    def on_step_end(self, *_, **__):
        self.counts.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def trained(name, folder, ours, resume=None, rows=2, **own):
    stock, config, settings, named = job(name, folder)
    bases = (stock, regraft.Trainer) if "last" in name else (regraft.Trainer, stock)
    arguments = config(
        str(folder / ("ours" if ours else "stock")),
        use_cpu=True,
        learning_rate=0.01,
        adam_epsilon=1e-3,
        max_steps=STEPS,
        per_device_train_batch_size=rows,
        logging_steps=1,
        save_steps=2,
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    own = {"options": {"min_shard_bytes": 0}} | own if ours else {}
    torch.manual_seed(0)
    kind, compiles = type("Mine", bases, {}) if ours else stock, Compiles()
    trainer = kind(args=arguments, callbacks=[compiles], **named, **own)
    trainer.remove_callback(hf.PrinterCallback)
    trainer.train(resume and f"{arguments.output_dir}/checkpoint-{resume}")
    return trainer, compiles.counts


def figures(trainer):
    keys = ("loss", "grad_norm", "reward", "eval_loss", "eval_sum", "eval_n")
    return [float(line[key]) for line in trainer.state.log_history for key in keys if key in line]


def like_the_stock_one(name, folder, resume=None):
    as_under_torchrun()
    rows, tolerance = 4 // dist.get_world_size(), 3e-2 if "bf16" in name else 1e-4
    stock, _ = trained(name, folder, False, resume, rows)
    ours, compiles = trained(name, folder, True, resume, rows)
    assert figures(ours) == pytest.approx(figures(stock), rel=tolerance, abs=tolerance)
    assert_same_weights(ours.model, stock.model, tolerance)
    if resume is None:
        others = [getattr(ours, "ref_model", None), *getattr(ours, "reward_funcs", [])]
        for model in filter(None, [ours.model, *others]):
            assert all(isinstance(p, DTensor) for p in model.parameters())
        assert any(
            "self_attn" in g or "SelfAttention" in g for g in regraft.report(ours.model).graphs
        )
        assert "seq2seq" in name or compiles[-1] == compiles[1]


SLOW = ["sft", "sft bf16", "dpo", "dpo lora", "dpo bf16 last", "seq2seq", "seq2seq last"]
SLOW += ["grpo", "grpo lora last", "grpo bf16"]


@pytest.mark.parametrize("name", ["sft lora last", *map(slow, SLOW)])
def test_it_trains_as_the_stock_one_does_and_resumes_on_one_rank(name, tmp_path):
    save_models(tmp_path)
    on_ranks(2, like_the_stock_one, name, tmp_path)
    on_ranks(1, like_the_stock_one, name, tmp_path, 2)


def on_a_mesh(name, folder, axes):
    as_under_torchrun()
    mesh = dist.init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))
    rules = ["tensor_parallel" if "tp" in axes else "sequence_parallel", "zero3", "schedule"]
    if name == "grpo":
        with pytest.raises(regraft.Error, match="a mesh without tp and sp"):
            trained(name, folder, True, mesh=mesh, rules=rules)
        return
    stock, _ = trained(name, folder, False, rows=2)
    ours, _ = trained(name, folder, True, rows=4, mesh=mesh, rules=rules)
    assert ours.get_total_train_batch_size(ours.args) == 2 * dist.get_world_size()
    if name == "sft":  # the others' batches are padded otherwise
        assert_same(figures(ours), figures(stock), 1e-4)
    assert_same_weights(ours.model, stock.model, 1e-4)


@pytest.mark.parametrize(
    ("name", "axes"),
    [
        slow("sft", {"tp": 2}),
        slow("sft", {"tp": 2, "dp_shard": 2}),
        slow("dpo padded", {"sp": 2}),
        slow("grpo", {"tp": 2}),
    ],
)
def test_ranks_that_share_a_batch_train_as_those_with_a_half_each(name, axes, tmp_path):
    save_models(tmp_path)
    on_ranks(2 * len(axes), on_a_mesh, name, tmp_path, axes)
