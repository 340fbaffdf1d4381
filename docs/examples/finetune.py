"""Fine-tunes a pretrained language model on a text file in bf16, on the GPUs if there are any.

    torchrun --nproc-per-node 2 docs/examples/finetune.py HuggingFaceTB/SmolLM2-135M-Instruct \\
        text.txt --steps 100 --output tuned

Each line of the file is one example. Run it again, and it resumes from its last checkpoint.
"""

import argparse
import functools
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

import regraft

RANKS = int(os.environ.get("WORLD_SIZE", 1))


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, or a folder")
    add("text", type=Path, help="a file in UTF-8")
    add("--steps", type=positive, required=True, help="the step to train up to")
    add("--output", type=Path, required=True, help="for the model, its tokenizer and checkpoints")
    add("--batch", type=positive, default=4 * RANKS, help="lines a step (default: 4 for each rank)")
    add("--length", type=positive, default=256, help="the most tokens of a line (default: 256)")
    add("--learning-rate", type=float, default=5e-5)
    add("--save-every", type=positive, default=100, metavar="STEPS")
    add("--plain", action="store_true", help="train without regraft, into another folder")
    arguments = parser.parse_args()
    if arguments.batch % RANKS:
        parser.error(f"--batch must be a multiple of the number of ranks, {RANKS}")
    try:
        text = arguments.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {arguments.text} as UTF-8: {error}")
    arguments.lines = [line.strip() for line in text.splitlines() if line.strip()]
    if not arguments.lines:
        parser.error(f"{arguments.text} holds no text")
    return arguments


class PrintLoss(transformers.TrainerCallback):
    def on_log(self, args, state, control, logs, **others):
        if state.is_world_process_zero and "loss" in logs:
            print(f"step {state.global_step} loss {float(logs['loss']):.4f}", flush=True)


def train(arguments, tokenizer):
    """Gives whether this is the first rank."""
    settings = transformers.TrainingArguments(
        arguments.output,
        max_steps=arguments.steps,
        per_device_train_batch_size=arguments.batch // RANKS,
        dataloader_drop_last=True,
        bf16=True,
        learning_rate=arguments.learning_rate,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_steps=arguments.save_every,
        save_total_limit=2,
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
    )
    lines = arguments.lines * -(-arguments.batch // len(arguments.lines))  # at least one batch
    texts = [line + tokenizer.eos_token for line in lines]
    examples = tokenizer(texts, truncation=True, max_length=arguments.length).input_ids
    # The weights and the optimizer stay in f32, and the step computes in bf16.
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)

    sharded = functools.partial(regraft.Trainer, rules=["zero3", "schedule", "fuse"])
    trainer = (transformers.Trainer if arguments.plain else sharded)(
        model,
        settings,
        train_dataset=[{"input_ids": ids, "labels": ids} for ids in examples],
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=8),
        processing_class=tokenizer,
        callbacks=[PrintLoss],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    states = arguments.output.glob("checkpoint-*/trainer_state.json")  # a checkpoint's last file
    saved = {int(state.parent.name.partition("-")[2]): state.parent for state in states}
    done = max(saved, default=0)
    if done < arguments.steps:
        trainer.train(str(saved[done]) if saved else None)
    else:
        regraft.load(model, saved[done])
        if trainer.is_world_process_zero():
            print(f"step {done} has been reached already")
    trainer.save_model()
    return trainer.is_world_process_zero()


def generate(folder, line):
    """The saved model needs nothing of regraft's."""
    words = line.split()
    prompt = " ".join(words[: 1 + len(words) // 4])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder).to(device)
    inputs = tokenizer(prompt, truncation=True, max_length=32, return_tensors="pt").to(device)
    tokens = model.generate(**inputs, max_new_tokens=24, pad_token_id=tokenizer.pad_token_id)
    print("generated:", tokenizer.decode(tokens[0], skip_special_tokens=True))


def main():
    arguments = parse_arguments()
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    except (OSError, ValueError) as error:
        sys.exit(
            f"{arguments.model} is no model's folder, and the hub has none by that name: {error}"
        )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    is_first = train(arguments, tokenizer)
    if dist.is_initialized():
        dist.destroy_process_group()
    if is_first:
        generate(arguments.output, arguments.lines[0])


if __name__ == "__main__":
    main()
