"""A job that moves from DeepSpeed keeps each setting that changes its result, or is refused."""

import gc
import json
import weakref

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import regraft
from models import WIDTH, Pair
from ranks import SHARD_ALL, assert_same_weights, on_ranks
from regraft import from_deepspeed_config as read
from test_checkpoints import seeded
from test_resuming import Rows, trainer

pytestmark = pytest.mark.filterwarnings("error:regraft passes over")


def test_rules_and_options(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    zero = {"stage": 3, "stage3_param_persistence_threshold": 1e4, "reduce_bucket_size": "auto"}
    zero |= {
        "offload_optimizer": {"device": "nvme", "nvme_path": str(tmp_path), "ratio": 0.5},
        "offload_param": {"device": "none", "pin_memory": True},
        "zero_quantized_weights": False,
    }
    config = {
        "zero_optimization": zero,
        "bf16": {"enabled": True},
        "communication_data_type": "bf16",
        "fp16": {"loss_scale": 0},
        "compile": {"deepcompile": True, "offload_activation": True},
        "compression_training": {
            "row_pruning": {"shared_parameters": {}, "different_groups": {"a": 1}}
        },
        "data_types": {"grad_accum_dtype": "fp32"},
        "train_micro_batch_size_per_gpu": 4,
        "steps_per_print": 10,
    }
    (file := tmp_path / "ds.json").write_bytes(b"\xef\xbb\xbf" + json.dumps(config).encode())
    with pytest.warns(UserWarning, match=r": zero_optimization\.\w+\.ratio, steps_per_print$"):
        arguments = read(file)
    offloads = ["offload_optimizer", "offload_activations"]
    assert arguments["rules"] == ["zero3", "schedule", "mixed_precision", *offloads]
    assert arguments["options"] == {
        "min_shard_bytes": 40000,
        "reduce_dtype": "bf16",
        "offload_dir": str(tmp_path),
    }
    assert regraft.is_compiled(regraft.compile(Pair(), **arguments))
    assert "offload_optimizer" in read({"zero_optimization": {"cpu_offload": True}})["rules"]

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(regraft.Error, match=r'cannot be "nvme".* choose "cpu"'):
        read(file)
    monkeypatch.setattr("regraft._api.default_device_type", lambda model: "cuda")
    with pytest.raises(regraft.Error, match="leave out offload_dir"):
        regraft.compile(Pair(), **arguments)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1,\n}', r"ds\.json:\d:\d: error"),
        ('{"bf16": {}, "bf16": {}}', "bf16 is given twice"),
        ('{"zero_optimization": {"stage": "3"}}', 'stage cannot be "3"'),
        ('{"zero_optimization": {"stage": "auto"}}', 'stage cannot be "auto"'),
        ('{"zero_optimization": {"zenflow": {}}}', "zenflow cannot be honoured. Remove"),
        ('{"zero_optimization": {"zero_quantized_gradients": true}}', "unquantized"),
        ('{"zero_optimization": {"offload_param": {"device": "nvme"}}}', "nvme"),
        (
            '{"zero_optimization": {"offload_param": {"device": "nvme", "nvme_path": "ds.json"}}}',
            "nvme",
        ),
        ('{"gradient_clipping": -1}', "gradient_clipping cannot be -1"),
        ('{"gradient_cliping": 1}', "gradient_cliping .* no key that regraft knows"),
        ('{"gradient_allreduce_op": "sum"}', "Multiply the loss"),
        ('{"communication_data_type": "fp16"}', "Choose fp32 or bf16"),
        ('{"fp16": {"enabled": true}}', "fp16.enabled cannot be honoured"),
        ('{"torch_autocast": {"enabled": true, "dtype": "float16"}}', "under torch.autocast"),
        ('{"data_types": {"grad_accum_dtype": "bf16"}}', "grad_accum_dtype cannot"),
        ('{"tensor_parallel": {"autotp_size": 2}}', "the set tensor_parallel"),
        ('{"curriculum_learning": {"enabled": true}}', "in your data loader"),
        ('{"optimizer": {"type": "Lamb"}}', "optimizer.type cannot be Lamb"),
        (
            '{"optimizer": {"type": "Adam", "params": {"bias_correction": false}}}',
            "bias_correction",
        ),
        ('{"optimizer": {"type": "Adam", "params": {"max_grad_norm": 1}}}', "max_grad_norm"),
        ('{"optimizer": {"type": "SGD", "params": {"momentum": "auto"}}}', 'cannot be "auto"'),
        ('{"scheduler": {"type": "OneCycle"}}', "scheduler.type cannot be OneCycle"),
        ('{"scheduler": {"type": "WarmupDecayLR"}}', "total_num_steps"),
    ],
)
def test_refused_as_it_is_read(tmp_path, monkeypatch, text, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ds.json").write_text(text)
    with pytest.raises(regraft.Error, match=message):
        read("ds.json")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"gradient_accumulation_steps": 4}, "accumulate 4 batches"),
        ({"train_batch_size": 6, "train_micro_batch_size_per_gpu": 2}, "accumulate 3 batches"),
        ({"train_batch_size": 5, "train_micro_batch_size_per_gpu": 2}, "train_batch_size is 5"),
        ({"optimizer": {"type": "Adam"}}, r"torch.optim.AdamW\(…, weight_decay=0.0\)"),
        ({"scheduler": {"type": "WarmupLR"}}, "WarmupLR"),
        ({"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, "torch.autocast"),
        ({"dataloader_drop_last": True}, "drop_last=True"),
    ],
)
def test_compile_refuses_what_only_the_loop_can_do(config, message):
    model, arguments = Pair(), read(config)
    with pytest.raises(regraft.Error, match=message):
        regraft.compile(model, **arguments)
    assert not regraft.is_compiled(model)


def batch(seed):
    return 30 * torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(seed))


@torch.compiler.set_stance("force_eager")
def clip_in_own_loop():
    for config, limit in (
        ({}, 1),
        ({"gradient_clipping": 0.1}, 0.1),
        ({"gradient_clipping": 0}, 0),
    ):
        arguments = read(config | {"zero_optimization": {"stage": 3}}) | {"options": SHARD_ALL}
        model, reference = regraft.compile(seeded(Pair), **arguments), seeded(Pair)
        for trained, ranks in ((model, [dist.get_rank()]), (reference, [0, 1])):
            optimizer = torch.optim.SGD(trained.parameters(), 0.1)
            for rank in ranks:
                for part in (0, 2):  # the sum is clipped, and not each part
                    (trained(batch(rank + part)).square().sum() / len(ranks)).backward()
            if trained is reference and limit:
                assert nn.utils.clip_grad_norm_(reference.parameters(), limit) > 2
            optimizer.step()
        assert_same_weights(model, reference)


@torch.compiler.set_stance("force_eager")
def test_gradients_are_not_clipped_in_parts():
    model = regraft.compile(Pair(), **read({}))
    first, second = (torch.optim.SGD(part.parameters(), 0.1) for part in (model.a, model.b))
    model(batch(0)).sum().backward()
    first.step()
    with pytest.raises(regraft.Error, match="of one optimizer, and this model has several"):
        second.step()


def test_a_loop_of_ones_own_is_clipped_by_default_too():
    on_ranks(2, clip_in_own_loop)


@torch.compiler.set_stance("force_eager")
def test_closures_overflows_and_the_end_of_a_model():
    config = {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}}
    model = regraft.compile(Pair(), **read(config))
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    for factor, distance in ((torch.inf, 0), (100, 1)):
        before = nn.utils.parameters_to_vector(model.parameters()).detach()
        optimizer.step(lambda m=model, k=factor: (k * m(batch(0)).sum()).backward())
        moved = nn.utils.parameters_to_vector(model.parameters()).detach() - before
        assert float(moved.norm()) == pytest.approx(distance)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


# What DeepSpeed 0.19.6's classes give, with an optimizer's rate of 0.1.
@pytest.mark.parametrize(
    ("name", "parameters", "rates"),
    [
        ("WarmupLR", {}, [0, 0, 0.063093, 0.1, 0.1, 0.1, 0.1, 0.1]),
        (
            "WarmupDecayLR",
            {
                "total_num_steps": 6,
                "warmup_min_lr": 0.02,
                "warmup_max_lr": 0.5,
                "warmup_type": "linear",
            },
            [0.02, 0.02, 0.18, 0.34, 0.5, 0.34, 0.18, 0.02],
        ),
        (
            "WarmupCosineLR",
            {"total_num_steps": 6, "warmup_min_ratio": 0.2, "cos_min_ratio": 0.1},
            [0, 0.02, 0.070474, 0.1, 0.0775, 0.0325, 0.01, 0.01],
        ),
    ],
)
def test_the_schedulers_give_deepspeeds_rates(name, parameters, rates):
    section = {"type": name, "params": parameters | {"warmup_num_steps": 3}}
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    scheduler = read({"scheduler": section})["loop"].scheduler.build(optimizer, {})
    for rate in rates:
        assert optimizer.param_groups[0]["lr"] == pytest.approx(rate, abs=1e-6)
        optimizer.step()
        scheduler.step()


def test_the_trainer_takes_batches_clipping_optimizer_and_scheduler_and_resumes(tmp_path):
    warmup = dict.fromkeys(("warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
    config = {
        "train_batch_size": 6,
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0.05,
        "optimizer": {"type": "Adam", "params": {"lr": "auto", "eps": 0.01, "weight_decay": 0.5}},
        "scheduler": {"type": "WarmupDecayLR", "params": warmup},
        "fp16": {"enabled": "auto", "loss_scale_window": 1000},
    }
    reference = seeded(Rows)
    optimizer = torch.optim.AdamW(reference.parameters(), 0.01, eps=0.01, weight_decay=0.5)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [0, 0, 1, 1, 2 / 3, 0].__getitem__)
    trainer(
        transformers.Trainer,
        reference,
        tmp_path / "plain",
        others={"optimizers": (optimizer, scheduler)},
        max_steps=5,
        save_strategy="no",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=3,
        max_grad_norm=0.05,
    ).train()
    for resume in (None, str(tmp_path / "checkpoint-2")):
        model = seeded(Rows)
        trainer(
            regraft.Trainer, model, tmp_path, others=read(config), max_steps=5, warmup_steps=2
        ).train(resume)
        assert_same_weights(model, reference, 1e-6)


def test_the_trainer_takes_over_from_compile_and_refuses_contradictions(tmp_path):
    model = regraft.compile(Rows(), **read({"gradient_clipping": 5}))
    (run := trainer(regraft.Trainer, model, tmp_path, max_steps=1, save_strategy="no")).train()
    assert run.args.max_grad_norm == 5
    before = model.a.bias.detach().clone()
    model.a.bias.grad = torch.full_like(before, 100)
    torch.optim.SGD(model.parameters(), 1).step()
    assert float((model.a.bias.detach() - before).norm()) == pytest.approx(5)
    left = read({"gradient_clipping": "auto", "train_batch_size": "auto"})
    run = trainer(
        regraft.Trainer,
        Rows(),
        tmp_path,
        others=left,
        max_grad_norm=3,
        gradient_accumulation_steps=2,
    )
    assert (run.args.max_grad_norm, run.args.gradient_accumulation_steps) == (3, 2)
    own = {"optimizer_cls_and_kwargs": (torch.optim.SGD, {})}
    for config, others, settings, message in (
        ({}, {}, {"max_grad_norm": 3}, "gradient_clipping is 1.0, but .* max_grad_norm=3"),
        ({"train_batch_size": 9, "train_micro_batch_size_per_gpu": "auto"}, {}, {}, "is 9"),
        ({"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, {}, {}, "bf16=True"),
        ({"fp16": {"enabled": "auto", "hysteresis": 2}}, {}, {"fp16": True}, "fp16.hysteresis"),
        ({"optimizer": {"type": "Adam"}}, own, {}, "another optimizer"),
    ):
        with pytest.raises(regraft.Error, match=message):
            trainer(regraft.Trainer, Rows(), tmp_path, others=read(config) | others, **settings)


def test_the_trainer_leaves_out_a_step_that_overflows(tmp_path):
    model, factors = Rows(), iter([1, torch.inf, 1, 1])
    model.a.weight.register_hook(lambda gradient: gradient * next(factors))
    config = {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}}
    (
        run := trainer(regraft.Trainer, model, tmp_path, others=read(config), save_strategy="no")
    ).train()
    assert run.optimizer.state[model.b.bias]["step"] == run.lr_scheduler.last_epoch == 3
    assert model.a.weight.isfinite().all()
