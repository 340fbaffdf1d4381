"""Pipeline parallelism."""

import copy
import os
import re
import signal
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import regraft
from conftest import slow
from models import VOCABULARY, WIDTH, Pair, llama, squared, stack, tiny
from ranks import (
    SHARD_ALL,
    assert_same,
    assert_same_weights,
    in_turn,
    like_one_process,
    on_ranks,
    seeded,
    start_ranks,
    steps,
    whole,
)
from test_meshes import mesh_of, train, uncompiled

PIPELINE = ["pipeline_parallel"]
TWO = {"micro_batches": 2}


def batch(generator, rows=4):
    """The rows have unequal numbers of targets, and the first has none."""
    ids = torch.randint(
        VOCABULARY,
        (rows, 2 * int(torch.randint(2, 4, (), generator=generator))),
        generator=generator,
    )
    labels = ids.clone()
    labels[0], labels[-1, :2] = -100, -100
    return {"input_ids": ids, "labels": labels}


def tokens(model, generator):
    return model(**batch(generator)).loss


def sections(model):
    return re.findall(r'control\.section\("(\w+ \d+)"', regraft.report(model).graphs[-1])


def pair(build, rules=PIPELINE, options=TWO, **axes):
    """The compiled model and the plain one."""
    torch.manual_seed(0)
    reference = copy.deepcopy(model := build())
    return regraft.compile(model, rules, mesh_of(**axes or {"pp": 2}), options), reference


def assert_same_gradients(model, reference, tolerance=2e-5):
    assert_same(*([p.grad for p in m.parameters()] for m in (model, reference)), tolerance)


def stages_take_turns_and_hold_their_own():
    model = train({"pp": 2}, PIPELINE, llama, tokens, {"micro_batches": 4})
    first = ["forward 0", "forward 1", "backward 0", "forward 2", "backward 1", "forward 3"]
    last = [f"{direction} {i}" for i in range(3) for direction in ("forward", "backward")]
    assert sections(model)[:6] == [first, last][dist.get_rank()]
    for name, parameter in model.named_parameters():
        is_first = "embed" in name or "layers.0" in name
        assert (parameter.to_local().numel() > 0) == (is_first == (dist.get_rank() == 0)), name


def weights_wait_in_a_split_backward():
    model = train({"pp": 2}, [*PIPELINE, "zero_bubble"], llama, tokens, TWO)
    if dist.get_rank() == 1:
        assert sections(model)[-3:] == ["backward 1", "weights 0", "weights 1"]


def any_number_of_rows():
    model, reference = pair(llama)
    for rows, count in [(4, 2), (3, 3), (6, 2), (1, 0)]:
        given = batch(seeded(0, rows), rows) | (
            {} if rows > 1 else {"labels": torch.ones(1, 4).long()}
        )
        given["input_ids"] = given["input_ids"][:, :4]
        given["labels"] = given["labels"][:, :4].contiguous()
        losses = [m(**given).loss for m in (model, reference)]
        assert_same(*losses)
        for loss in losses:
            (3 * loss).backward()
        assert_same_gradients(model, reference)
        assert len(sections(model)) == 2 * count, rows


def every_rank_gets_the_outputs():
    model, reference = pair(llama)
    given = batch(seeded(0, 0))
    assert_same(*(m(**given).logits for m in (model, reference)))
    with torch.no_grad():
        outputs = [m(given["input_ids"], output_hidden_states=True) for m in (model, reference)]
    assert_same(*((each.logits, each.hidden_states) for each in outputs))
    prompt = given["input_ids"][:2]
    assert_same(
        *(m.generate(prompt, max_new_tokens=2, do_sample=False) for m in (model, reference))
    )


def a_second_loss_makes_backward_wait():
    def distilled(model, generator):
        output = model(**batch(generator))
        return output.loss + output.logits.square().mean()

    model = train({"pp": 2}, PIPELINE, llama, distilled, TWO)
    assert sections(model) == ["forward 0", "forward 1", "backward 0", "backward 1"]


def inputs_get_their_gradients():
    model, reference = pair(stack)
    inputs = [torch.ones(4, WIDTH).cumsum(0).requires_grad_() for _ in range(2)]
    for each, x in zip((model, reference), inputs, strict=True):
        each(x).square().sum().backward()
    assert_same(inputs[0].grad, inputs[1].grad)
    assert_same_gradients(model, reference)


class Normalised(nn.Module):
    """Its rows depend on each other, and it writes buffers."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(m for _ in range(2) for m in (nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)))
        )
        self.temperature = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return self.layers(x).tanh() * self.temperature


def what_cannot_be_divided_runs_whole():
    model, reference = pair(Normalised)
    steps(reference, [0], squared)
    with pytest.warns(UserWarning, match="cannot divide aten.*batch_norm.* in layers.1"):
        steps(model, [0], squared)
    assert_same(model.state_dict(), reference.state_dict(), 1e-4)


class Encoder(nn.Module):
    """It puts the batch second."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 1, 8, 0.0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, x):
        return self.layers(x.unflatten(0, (2, 2))).sin().mean()


def other_kinds_of_model():
    warnings.filterwarnings("error", "regraft cannot divide")
    model = train({"pp": 2}, PIPELINE, lambda: tiny("gpt2", use_cache=True), tokens, TWO)
    assert sections(model)[1] == ["forward 1", "backward 0"][dist.get_rank()]
    warnings.filterwarnings("ignore", "regraft cannot divide")
    train({"pp": 2}, PIPELINE, Encoder, squared, TWO)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        vocab_size=VOCABULARY, **sizes, dropout_rate=0.0, decoder_start_token_id=0
    )
    train({"pp": 2}, PIPELINE, lambda: transformers.T5ForConditionalGeneration(config), tokens, TWO)


@pytest.mark.slow
def test_a_cache_an_encoder_and_a_decoder():
    on_ranks(2, other_kinds_of_model)


def broken(model, x):
    x = model.blocks[1](model.blocks[0](x))
    torch._dynamo.graph_break()
    return model.b(model.blocks[2](x) + model.blocks[0](x))


def graph_breaks_and_uncompiled_code():
    train({"pp": 2}, PIPELINE, lambda: stack(broken), squared, TWO)
    train({"pp": 2}, PIPELINE, stack, uncompiled, TWO)


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.scales = nn.ModuleList(nn.Linear(1, 256, bias=False) for _ in range(2))

    def forward(self, x):
        return tuple(nn.functional.dropout(layer(x), 0.5) for layer in self.scales)


def stages_and_micro_batches_draw_other_masks():
    model, _ = pair(Dropping)
    masks = [part != 0 for _ in range(2) for y in model(torch.ones(4, 1)) for part in y.chunk(2)]
    assert len({tuple(mask.flatten().tolist()) for mask in masks}) == 8
    first, _ = model(torch.ones(4, 1))
    first.sum().backward()
    assert_same(model.scales[0].weight.grad, 2.0 * (first != 0).sum(0)[:, None])


def narrow_gradients_add_up_in_f32():
    model, reference = pair(lambda: llama().bfloat16(), options={"micro_batches": 4})
    exact = copy.deepcopy(reference).double()
    for each in (model, reference, exact):
        tokens(each, seeded(0, 0)).backward()
    errors = [
        sum(
            (whole(p.grad) - q.grad).square().sum()
            for p, q in zip(m.parameters(), exact.parameters(), strict=True)
        )
        for m in (model, reference)
    ]
    assert errors[0] < 2 * errors[1]


def accumulated(model, generator):
    if not regraft.is_compiled(model):
        return tokens(model, generator) + tokens(model, generator)
    with regraft.no_sync(model):
        tokens(model, generator).backward()
    return tokens(model, generator)


def meshes_that_do_not_fit():
    with pytest.raises(regraft.Error, match="needs a mesh with the axis pp, unlike tp:2"):
        regraft.compile(Pair(), PIPELINE, mesh_of(tp=2))
    with pytest.raises(regraft.Error, match=r"2 stages of pp need as many .* the model has 1"):
        regraft.compile(nn.Linear(2, 2), PIPELINE, mesh_of(pp=2))
    with pytest.warns(UserWarning, match="no weight is put on the stage 1 of pp"):
        regraft.compile(Pair(), ["zero3"], mesh_of(pp=2))


def a_failure_on_one_stage_reaches_the_other():
    model, reference = pair(llama)
    for key in ("input_ids", "labels"):
        given = batch(seeded(0, 0))
        given[key][2, 3] = VOCABULARY
        with pytest.raises((regraft.Error, IndexError, RuntimeError)):
            model(**given).loss.backward()
    for each in (model, reference):
        steps(each, [0], tokens)
    assert_same_weights(model, reference)


def test_two_stages_train_as_one_process():
    on_ranks(
        2,
        in_turn,
        stages_take_turns_and_hold_their_own,
        weights_wait_in_a_split_backward,
        any_number_of_rows,
        a_second_loss_makes_backward_wait,
        narrow_gradients_add_up_in_f32,
        a_failure_on_one_stage_reaches_the_other,
    )


def test_a_pipeline_behaves_as_the_plain_model():
    on_ranks(
        2,
        in_turn,
        every_rank_gets_the_outputs,
        inputs_get_their_gradients,
        what_cannot_be_divided_runs_whole,
        graph_breaks_and_uncompiled_code,
        stages_and_micro_batches_draw_other_masks,
        meshes_that_do_not_fit,
    )


def on_threads_or_inductor(seed, executor):
    os.environ["REGRAFT_STREAM_THREADS"] = seed
    like_one_process(
        llama,
        lambda model, ranks: steps(model, ranks, tokens),
        [*PIPELINE, "zero_bubble"],
        {"micro_batches": 4},
        sharing=2,
        mesh=mesh_of(pp=2),
        executor=executor,
    )


@pytest.mark.parametrize(("seed", "executor"), [("3", "native"), slow("", "inductor")])
def test_messages_have_a_stream_of_their_own(seed, executor):
    on_ranks(2, on_threads_or_inductor, seed, executor)


def mixed(model_type, axes, rules, options, loss):
    warnings.filterwarnings("error", "regraft cannot divide")
    layers = max(axes.get("pp", 1), 2)
    model = train(axes, rules, lambda: tiny(model_type, layers), loss, TWO | options)
    assert not regraft.report(model).uncompiled
    assert options.get("loss_alone") is False or sections(model)[-1].endswith(" 1")
    assert "at_once" in regraft.report(model).graphs[-1] or "loss_alone" in options


EVERYTHING = ["zero3", "schedule", "fuse", "chunk", "recompute"]
LEAST = {"memory_budget": "min", "chunk_rows": 4}


@pytest.mark.parametrize(
    ("model_type", "axes", "rules", "options", "loss"),
    [
        ("llama", {"pp": 2, "dp_shard": 2}, [*PIPELINE, *EVERYTHING], LEAST, accumulated),
        (
            "qwen3_moe",
            {"pp": 2, "ep": 2},
            [*PIPELINE, "expert_parallel", "zero3", "schedule"],
            {},
            tokens,
        ),
        slow(
            "gpt2",
            {"dp_replicate": 2, "pp": 2},
            [*PIPELINE, "zero_bubble", "schedule"],
            {},
            accumulated,
        ),
        slow("llama", {"pp": 4}, [*PIPELINE, "zero_bubble", "fuse"], {}, tokens),
        slow(
            "llama", {"tp": 2, "pp": 2}, [*PIPELINE, "tensor_parallel", *EVERYTHING], LEAST, tokens
        ),
        slow("llama", {"pp": 2, "sp": 2}, [*PIPELINE, "sequence_parallel", "zero3"], {}, tokens),
        slow(
            "llama",
            {"pp": 2, "dp_shard": 2},
            [*PIPELINE, "zero1", "recompute"],
            {"memory_budget": "min", "loss_alone": False},
            accumulated,
        ),
        slow(
            "gpt_oss",
            {"pp": 2, "ep": 2},
            [*PIPELINE, "zero_bubble", "expert_parallel", *EVERYTHING],
            LEAST,
            accumulated,
        ),
    ],
)
def test_a_pipeline_combines_with_other_axes(model_type, axes, rules, options, loss):
    on_ranks(4, mixed, model_type, axes, rules, options, loss)


@pytest.mark.slow
def test_every_axis_at_once():
    axes = {"pp": 2, "ep": 2, "sp": 2, "tp": 2}
    rules = [*PIPELINE, "expert_parallel", "sequence_parallel", "tensor_parallel", *EVERYTHING]
    on_ranks(16, mixed, "qwen3_moe", axes, rules, {}, accumulated)


def trained(model, optimizer, replica, replicas, first_step):
    for step in (first_step, first_step + 1):
        for each in [replica] if regraft.is_compiled(model) else range(replicas):
            share = 1 if regraft.is_compiled(model) else replicas
            (tokens(model, seeded(each, step)) / share).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
        optimizer.zero_grad()


def resumed_on_other_meshes(folder):
    def build():
        return tiny("qwen3_moe")

    def adam(model):
        return torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4)

    torch.manual_seed(0)
    plain = adam(reference := build())
    meshes = [
        ({"pp": 2, "dp_shard": 2}, [*PIPELINE, "zero3"], "dp_shard"),
        ({"ep": 2, "tp": 2}, ["expert_parallel", "tensor_parallel", "zero3"], "ep"),
        ({"ep": 2, "pp": 2}, [*PIPELINE, "expert_parallel"], "ep"),
    ]
    if dist.get_rank() == 0:
        reference.save_pretrained(folder / "start")
    dist.barrier()
    for number, (axes, rules, data) in enumerate(meshes):
        options = (SHARD_ALL if "zero3" in rules else {}) | (TWO if "pp" in axes else {})
        with torch.device("meta"):
            model = build()
        optimizer = adam(regraft.compile(model, rules, mesh := mesh_of(**axes), options))
        if number == 0:
            regraft.load(model, folder / "start")
        else:
            regraft.load_checkpoint(model, optimizer, folder / "checkpoint")
        trained(model, optimizer, mesh.get_local_rank(data), 2, 2 * number)
        trained(reference, plain, 0, 2, 2 * number)
        regraft.save_checkpoint(model, optimizer, folder / "checkpoint")
    regraft.export(model, folder / "end")
    exported = transformers.AutoModelForCausalLM.from_pretrained(folder / "end")
    assert_same(exported.state_dict(), reference.state_dict(), 1e-4)


def test_a_checkpoint_resumes_on_another_mesh(tmp_path):
    on_ranks(4, resumed_on_other_meshes, tmp_path)


def killed_in_the_second_step(axis, rules, folder):
    model = regraft.compile(tiny("qwen3_moe"), rules, mesh_of(**{axis: 2}))
    steps(model, [0], tokens, count=1)
    (folder / f"ready{dist.get_rank()}").touch()
    try:
        steps(model, [0], tokens, count=10**6)
    except regraft.Error as error:
        (folder / "error").write_text(str(error))
    os._exit(0)


@pytest.mark.parametrize(
    ("axis", "rules"),
    [
        ("pp", PIPELINE),
        slow("ep", ["expert_parallel"]),
        slow("tp", ["tensor_parallel"]),
        slow("sp", ["sequence_parallel"]),
        slow("dp_shard", ["zero3"]),
        slow("dp_replicate", ["ddp"]),
    ],
)
def test_a_killed_rank_ends_the_job(axis, rules, tmp_path):
    ranks = start_ranks(2, tmp_path, killed_in_the_second_step, axis, rules, tmp_path)
    survivor, victim = ranks.processes
    while survivor.is_alive() and len(list(tmp_path.glob("ready*"))) < 2:
        survivor.join(0.2)
    os.kill(victim.pid, signal.SIGKILL)
    survivor.join(60)
    survivor.kill()
    assert "another rank has died" in (tmp_path / "error").read_text()


@pytest.mark.parametrize("value", ['"mine"', "type(x)"])
def test_a_users_tag_named_batch_makes_no_pipeline(value, tmp_path):
    mine = tmp_path / "mine.rules"
    mine.write_text(f"rule mark once: x @ input() where is_tensor(x) => tag x batch = {value}\n")
    like_one_process(Pair, lambda model, ranks: steps(model, ranks, squared), [mine])
