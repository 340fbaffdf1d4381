"""What is computed ahead of time follows the weights, however they change."""

import threading

import numpy
import pytest
import safetensors.torch
import torch
from torch import nn

import regraft
from models import WIDTH, Pair
from regraft._api import planner_of
from regraft._compat import private
from regraft._config.rules import load_rules
from regraft._runtime import HeldResults, Precomputation, Recipe

SIZE = 1000


def read(body):
    return load_rules([]).read("test", f"regraft 1\ngraph g(strides=exact) {{\n{body}\n}}\n")


def recipe(op="neg"):
    return Recipe(read(f"%w = input : f32[{SIZE}]\n%y = aten.{op}(%w) : f32[{SIZE}]\nreturn %y"))


def follows(weight, write):
    """Once for the write, and not again."""
    held, negate = HeldResults(), recipe()
    for _ in range(2):
        (before,) = held.fetch(negate, [weight])
    write(weight)
    for _ in range(2):
        (after,) = held.fetch(negate, [weight])
    assert torch.equal(after, -weight)
    assert not torch.equal(after, before)
    assert (held.computations(), held.bytes()) == (2, weight.nbytes)


def in_inference_mode(weight):
    with torch.inference_mode():
        weight[77] = 5


def as_a_statistic(weight):
    """One element changes, and no version does."""
    x = weight.detach().expand(2, SIZE).clone()
    x[:, 77] += 1
    torch.batch_norm(x, None, None, weight.detach(), torch.ones(SIZE), True, 0.5, 1e-5, False)


def by_a_fused_optimizer(weight):
    weight.grad = torch.zeros(SIZE).index_fill(0, torch.tensor(77), 1)
    torch.optim.SGD([weight], 1.0, fused=True).step()


WRITES = {
    "in place": lambda w: w.detach()[77].add_(1),
    "through data": lambda w: w.data[77].add_(1),
    "other data": lambda w: setattr(w, "data", w.data + 1),
    "through a new array": lambda w: w.detach().numpy().__setitem__(77, 5),
    "through the storage": lambda w: w.untyped_storage()[308:312].fill_(0),
    "in inference mode": in_inference_mode,
    "as a statistic": as_a_statistic,
    "by a fused optimizer": by_a_fused_optimizer,
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_to_one_element_is_seen(write, tmp_path):
    follows(nn.Parameter(torch.randn(SIZE)), write)
    safetensors.torch.save_file({"w": torch.randn(SIZE)}, tmp_path / "mapped")
    follows(nn.Parameter(safetensors.torch.load_file(tmp_path / "mapped")["w"]), write)


def test_so_is_one_to_an_inference_tensor_or_a_lazy_clone():
    with torch.inference_mode():
        weight = torch.randn(SIZE)
    follows(weight, in_inference_mode)
    clone, held = torch._lazy_clone(original := torch.randn(SIZE)), HeldResults()
    held.fetch(recipe(), [clone])
    clone.data[77] += 1
    assert torch.equal(held.fetch(recipe(), [clone])[0], -clone)
    assert original[77] != clone[77]


def test_memory_that_others_can_reach_is_compared():
    lent = torch.randn(SIZE)
    array = lent.numpy()
    follows(lent, lambda _: array.__setitem__(77, 5))
    borrowed = numpy.ones(SIZE, numpy.float32)
    follows(torch.from_numpy(borrowed), lambda _: borrowed.__setitem__(77, 5))
    shared = torch.randn(SIZE).share_memory_()
    other = torch.from_dlpack(shared)
    follows(shared, lambda _: other[77].add_(1))


def test_a_write_through_an_old_pointer_is_seen_if_whole_or_told():
    weight = torch.randn(SIZE)
    other = torch.from_dlpack(weight)
    follows(weight, lambda _: other.mul_(2))
    follows(weight, lambda _: (other[77].add_(1), weight.data_ptr()))


def test_watchers_of_one_weight_do_not_hide_a_write_from_each_other():
    weight, negate, stores = torch.randn(SIZE), recipe(), [HeldResults() for _ in range(3)]
    for step in range(3):
        for held in stores:
            assert torch.equal(held.fetch(negate, [weight])[0], -weight)
        stores.pop(0)
        weight.data[77] = step
    torch._lazy_clone(weight)  # which needs the storage's hook


def test_a_kernel_that_takes_a_mutable_pointer_to_read_is_no_write():
    graph = read("""
        %w = param "w" : f32[4]
        %a = regraft.swiglu(%w, %w) : f32[4] {precomputed}
        %b = regraft.rms_norm(%w, %w, 0.1) : f32[4] {precomputed}
        %y = aten.add.Tensor(%a, %b) : f32[4]
        return %y""")
    ahead, held, weight = Precomputation.of(graph, "g"), HeldResults(), torch.randn(4)
    for _ in range(3):
        ahead.fetch([weight], held)
    assert held.computations() == len(ahead.parts) == 2


def test_threads_share_results():
    weight, negate, held, wrong = torch.randn(SIZE), recipe(), HeldResults(), []

    def work():
        own = torch.randn(SIZE)
        for step in range(200):
            own.data[77] = step
            for each in (weight, own):
                wrong.append(not torch.equal(held.fetch(negate, [each])[0], -each))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [False] * 1600


def test_the_tag_counts_only_where_it_is_true():
    ahead = Precomputation.of(
        read("""
        %w = param "w" : f32[4]
        %state = param "state" : f32[4]
        %x = input : f32[4]
        %view = aten.view(%w, [4]) : f32[4] {precomputed}
        %right = aten.exp(%view) : f32[4] {precomputed}
        %varies = aten.mul.Tensor(%right, %x) : f32[4] {precomputed}
        %drawn = aten.rand_like(%w) : f32[4] {precomputed}
        %of_written = aten.exp(%state) : f32[4] {precomputed}
        %written = aten.sin(%w) : f32[4] {precomputed}
        %picked = aten.nonzero(%w) : i64[u0, 1] {precomputed}
        %count = aten.sum(%picked) : i64[] {precomputed}
        %returned = aten.cos(%w) : f32[4] {precomputed}
        %a = aten.add_.Tensor(%written, %x) : f32[4]
        %b = aten.add_.Tensor(%state, %x) : f32[4]
        %y = aten.cat([%view, %varies, %drawn, %of_written, %a]) : f32[20]
        %z = aten.mul.Tensor(%y, %count) : f32[20]
        return %z, %returned"""),
        "g",
    )
    assert [(part.weights, part.results) for part in ahead.parts] == [([0], ["right"])]
    kinds = {node.results[0].name: node.op for node in ahead.rest.nodes("g")[:-1]}
    assert (kinds["right"], kinds["view"]) == ("input", "aten.view")


def test_what_is_assumed_of_pytorch():
    shared = nn.Linear(1, 1)
    model = nn.Sequential(nn.Sequential(shared, nn.ReLU()), shared, nn.Tanh())
    model.add_module("absent", None)
    assert list(private.all_modules(model)) == list(model.modules())
    assert private.are_ordinary([shared.weight, torch.ones(1)])
    assert not private.are_ordinary([torch.ones(1, device="meta")])
    with private.FakeTensorMode():
        assert not private.are_ordinary([])


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(5, 5))
        self.register_buffer("scale", torch.rand(5))
        self.register_buffer("calls", torch.zeros(5))

    def forward(self, x):
        self.calls += 1
        return x @ (self.weight * self.scale.exp()) + self.calls.sqrt()

    def expected(self, x):
        return x @ (self.weight * self.scale.exp()) + self.calls.sqrt()


def test_a_models_own_arithmetic_is_held_once_for_all_its_graphs_and_goes_with_it():
    model, x = regraft.compile(Scaled(), ["precompute"]), torch.randn(3, 5)
    held = planner_of(model, "").held_results
    for mode in (torch.inference_mode, torch.no_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(model(x), model.expected(x))
    assert len(regraft.report(model).graphs) == 2
    assert (held.computations(), regraft.report(model).precomputed_bytes) == (1, 100)
    for _ in range(3):
        model.scale = torch.rand(5)
        with torch.no_grad():
            torch.testing.assert_close(model(x), model.expected(x))
    assert (held.computations(), held.bytes()) == (4, 100)
    del model
    assert held.bytes() == 0


def test_a_backend_holds_results_for_each_module_that_shares_its_graph():
    backend, x = regraft.backend(["precompute"]), torch.randn(3, 5)
    call, modules = torch.compile(lambda module: module(x), backend=backend), [Scaled(), Scaled()]
    with torch.no_grad():
        for module in modules * 2:
            torch.testing.assert_close(call(module), module.expected(x))
    assert backend.planner.held_results.computations() == 2


def test_what_the_data_sizes_stays_in_the_run():
    model = Pair(lambda m, x: m.a(x) + m.b.bias[m.b.bias > 0].sum())
    model.b.requires_grad_(False)
    expected = model(x := torch.randn(3, WIDTH))
    torch.testing.assert_close(regraft.compile(model, ["precompute"])(x), expected)
    assert not regraft.report(model).uncompiled
