"""Ranks that disagree, raise or die: all of them raise, and none hangs."""

import contextlib
import io
import os
import signal
import time
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn

import regraft
from models import WIDTH, Pair, squared
from ranks import (
    SHARD_ALL,
    compiled,
    in_turn,
    like_one_process,
    on_ranks,
    seeded,
    start_ranks,
    train_like_one_process,
    whole,
)
from regraft._backend import executable
from regraft._distributed import collective_checker, deadlocks

SCHEDULED = ["zero3", "schedule"]


def odd():
    return dist.get_rank() == 1


def all_raise(work, *parts, device="cpu"):
    """Afterwards, the user's own group must still work."""
    with pytest.raises(regraft.Error) as raised:
        work()
    assert [part for part in parts if part not in str(raised.value)] == [], raised.value
    dist.all_reduce(total := torch.ones(1, device=device))
    assert total == dist.get_world_size()


def step(model):
    squared(model, None).backward()


def disagree_at_compile(folder):
    all_raise(
        lambda: compiled(Pair(), ["ddp" if odd() else "zero3"]),
        "ranks 0, 2 come to the parameter a.weight (torch.float32 [5, 5], trainable,",
        "placement shard",
        "rank 1 comes to the parameter a.weight",
    )
    all_raise(
        lambda: compiled(Pair(**{"c" if odd() else "d": nn.Linear(1, 1)})), "c.weight", "d.weight"
    )
    all_raise(lambda: compiled(Pair().requires_grad_(odd())), "a.weight", "frozen")
    all_raise(lambda: compiled(Pair(), [folder / "gone.rules" if odd() else "zero3"]), "gone.rules")

    (own := folder / f"{dist.get_rank()}.rules").write_text(
        'rule r once: comm.reduce_scatter(g, world=n, reduce="mean")'
        " => comm.reduce_scatter(g, world=n)"
    )
    model = compiled(Pair(), ["zero3", own][: 1 + odd()])
    all_raise(
        lambda: step(model), "rank 1 comes to comm.reduce_scatter of the gradient of b.", '"sum"'
    )
    model = compiled(Pair(), SCHEDULED, memory_budget="min" if odd() else "auto")
    all_raise(lambda: step(model), "memory_budget", "rank 1 comes to comm.all_gather")
    train_like_one_process(Pair, squared)


def test_other_rules_options_or_parameters(tmp_path):
    on_ranks(3, disagree_at_compile, tmp_path)


def call_other_models():
    first, second = compiled(Pair()), compiled(Pair())
    all_raise(lambda: step(first if odd() else second), "a.weight in model")


def test_other_models():
    on_ranks(2, call_other_models)


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.pair, self.table, self.last = Pair(), nn.Embedding(3, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, ids, scale):
        x = self.pair(torch.ones(WIDTH, device=ids.device)) + self.table(ids)
        return self.last(fragile(x, scale)).square().sum()


@torch.library.custom_op("testing::fragile", mutates_args=())
def fragile(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    if scale == 0:
        raise ZeroDivisionError("on purpose")
    return x.clone()


fragile.register_fake(lambda x, scale: torch.empty_like(x))
fragile.register_autograd(
    lambda context, gradient: (fragile(gradient, context.saved_tensors[0] - 1), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
)


def raise_and_go_on(rules, device="cpu"):
    def run(model, index=0, scale=2, hook=None):
        model.zero_grad()
        if hook:
            handle = model.pair.a.weight.register_hook(hook)
        try:
            model(torch.tensor([index], device=device), torch.tensor(scale)).backward()
        finally:
            if hook:
                handle.remove()
        return [whole(parameter.grad) for parameter in model.parameters()]

    model = compiled(Lookup(), rules)
    expected = run(model)
    # Inside forward's graph, inside backward's, and in the user's own part of backward. No process
    # survives a bad index on a GPU.
    for fault in (
        {"index": 7} if device == "cpu" else {"scale": 0},
        {"scale": 1},
        {"hook": lambda _: 1 / 0},
    ):
        for everywhere in (False, True):
            if odd() or everywhere:
                with pytest.raises((IndexError, ZeroDivisionError)):
                    run(model, **fault)
            else:
                with pytest.raises(regraft.Error, match="rank 1 comes to an exception"):
                    run(model)
            dist.barrier()
            torch.testing.assert_close(run(model), expected)


@pytest.mark.parametrize("rules", [SCHEDULED, ["ddp"]])
def test_an_exception_reaches_every_rank_and_leaves_the_next_step_right(rules):
    on_ranks(2, raise_and_go_on, rules)


def deviate_in_a_steady_job(rules, device="cpu", transport="torch"):
    """The others start the collectives of their habit before they hear of it."""

    def gradients(model):
        model.zero_grad()
        squared(model, torch.Generator().manual_seed(dist.get_rank())).backward()
        return [whole(parameter.grad) for parameter in model.parameters()]

    options = {"memory_budget": "min"} | SHARD_ALL if "zero3" in rules else {}
    model = regraft.compile(Pair().to(device), rules, options=options, transport=transport)
    other = regraft.compile(Pair().to(device), rules, options=options, transport=transport)
    for deviation in ("another model", "no backward"):
        expected = [gradients(model) for _ in range(3)][-1]
        if deviation == "another model":
            own = other if odd() else model
            all_raise(lambda own=own: gradients(own), "rank 1 comes to", "model", device=device)
        else:
            loss = squared(model, None)
            if not odd():  # whose loss has raised, say, and which goes on to the next batch
                with pytest.raises(regraft.Error, match=r"rank 1 comes to(?s:.*)left out"):
                    loss.backward()
        torch.testing.assert_close(gradients(model), expected)


@pytest.mark.parametrize("rules", [SCHEDULED, ["ddp"]])
def test_a_rank_that_deviates_in_a_steady_job(rules):
    on_ranks(3, deviate_in_a_steady_job, rules)


def lose_a_batch():
    def loop(model, ranks):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in range(6):
            optimizer.zero_grad()
            with contextlib.suppress(ValueError, regraft.Error):
                for rank in ranks:
                    loss = squared(model, seeded(rank, batch)) / len(ranks)
                    if rank == 1 and batch in (0, 4):
                        raise ValueError("a bad batch")
                    loss.backward()
                optimizer.step()

    for rules in (SCHEDULED, ["zero3"], ["ddp"]):
        like_one_process(Pair, loop, rules)


def interrupt():
    @torch.compiler.disable
    def press(m):
        if m.pressed:
            signal.raise_signal(signal.SIGINT)

    def during_announcement(*arguments, **named):
        collective_checker._all_gather = post
        signal.raise_signal(signal.SIGINT)
        return post(*arguments, **named)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    post, model = (
        collective_checker._all_gather,
        Pair(lambda m, x: m.b((m.a(x), press(m))[0]), pressed=0),
    )
    step(compiled(model))
    for early in (False, True):
        model.pressed = odd() and not early
        if odd() and early:
            collective_checker._all_gather = during_announcement
        with pytest.raises(KeyboardInterrupt if odd() else regraft.Error) as raised:
            step(model)
        assert odd() or "KeyboardInterrupt" in str(raised.value)
        model.pressed = False
        step(model)


def test_a_rank_whose_loss_raises_or_that_is_interrupted_stays_in_step():
    on_ranks(2, in_turn, lose_a_batch, interrupt)


def count_waits():
    model, events = compiled(Pair(), SCHEDULED), []
    for _ in range(4):
        step(model)
        model.zero_grad()
    post, running = collective_checker._all_gather, executable.Executable._running

    def noting_post(*arguments, **named):
        work = post(*arguments, **named)
        events.append("post")
        return types.SimpleNamespace(wait=lambda *limit: (events.append("wait"), work.wait()))

    @contextlib.contextmanager
    def noting_run(self, plan, sizes, backward, **named):
        with running(self, plan, sizes, backward, **named) as given:
            events.append("backward" if backward else "forward")
            yield given

    collective_checker._all_gather, executable.Executable._running = noting_post, noting_run
    step(model)
    assert " ".join(events) == (
        "post wait post forward wait post wait post backward wait post wait"
    )


def test_a_steady_pass_starts_before_its_announcement_is_answered():
    on_ranks(2, count_waits)


def write_before_backward(folder):
    def run(model, write):
        model.zero_grad()
        loss = squared(model, torch.Generator().manual_seed(0))
        with torch.no_grad():
            write(model)
        loss.backward()
        return whole(model.a.weight.grad)

    def update(model):
        model.b.weight.grad = torch.ones_like(model.b.weight)
        torch.optim.SGD([model.b.weight], lr=1).step()

    regraft.export(built := compiled(Pair()), folder / "saved")
    with torch.device("meta"):
        empty = Pair()
    regraft.load(loaded := compiled(empty), folder / "saved")
    for model in (built, loaded, compiled(Pair(), ["ddp"])):
        # Backward does not read a bias.
        expected = run(model, lambda m: None)
        torch.testing.assert_close(run(model, lambda m: m.b.bias.add_(1)), expected)
        for write in (lambda m: m.b.weight.mul_(2), update):
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                run(model, write)


def test_a_weight_that_changed_since_forward_is_an_error_in_backward(tmp_path):
    on_ranks(2, write_before_backward, tmp_path)


def raise_while_tracing():
    def forward(m, x):
        if len(x) != 4:
            raise ValueError("a bad batch")
        return m.b(m.a(x))

    step(model := compiled(Pair(forward), SCHEDULED))
    for _ in range(2):
        with pytest.raises(ValueError if odd() else regraft.Error, match="a bad batch"):
            model(torch.ones(4 + odd(), WIDTH))
        step(model)


def test_a_raise_in_one_ranks_forward_does_not_leave_it_uncompiled():
    on_ranks(2, raise_while_tracing)


def evaluate_alone():
    model = compiled(Pair(), ["ddp", "schedule"])
    step(model)
    if odd():
        with torch.no_grad():
            assert squared(model, None) > 0
    step(model)


def test_with_whole_weights_one_rank_can_evaluate_alone():
    on_ranks(2, evaluate_alone)


def save_alone():
    deadlocks.PATIENCE = 1.0
    model = compiled(Pair())
    if odd():
        time.sleep(2.5)  # a rank that is only slow is waited for
    step(model)
    if odd():
        with pytest.raises(regraft.Error, match=r"a\.weight.*rank 0 waits in a collective"):
            torch.save(model.state_dict(), io.BytesIO())
    dist.barrier()
    all_raise(lambda: step(model), "rank 1 comes to comm.all_gather of a.weight")
    step(model)


def test_a_rank_that_waits_for_one_in_a_barrier_raises():
    on_ranks(2, save_alone)


@torch.library.custom_op("testing::fatal", mutates_args=())
def fatal(x: torch.Tensor, in_backward: bool) -> torch.Tensor:
    if in_backward and odd():
        os.kill(os.getpid(), signal.SIGKILL)
    return x.clone()


fatal.register_fake(lambda x, in_backward: torch.empty_like(x))
fatal.register_autograd(lambda context, gradient: (fatal(gradient, True), None))


def die(folder, in_backward):
    model = compiled(Pair(lambda m, x: m.b(fatal(m.a(x), False))))
    squared(model, None)
    dist.barrier()
    if odd() and not in_backward:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(regraft.Error, match="another rank has died"):
        step(model)
    (folder / f"failed{dist.get_rank()}").touch()
    os._exit(0)


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_killed_rank_makes_the_others_fail(tmp_path, in_backward):
    for process in start_ranks(3, tmp_path, die, tmp_path, in_backward).processes:
        process.join(100)
    assert sorted(file.name for file in tmp_path.glob("failed*")) == ["failed0", "failed2"]
