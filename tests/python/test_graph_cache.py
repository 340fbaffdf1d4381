"""Step graphs on disk are found again, and never when anything has changed."""

import gzip
import multiprocessing
import os
import runpy
import signal
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import ranks  # noqa: F401 (its server forks at once)
import regraft
from models import WIDTH, Pair, squared, stack
from ranks import like_one_process, steps
from regraft._backend import graph_cache
from regraft._support.store import Store


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("REGRAFT_CACHE", str(tmp_path))
    return tmp_path / "graphs"


def is_cached(build=Pair, loss=squared, rules=("zero3",)):
    """Whether or not, it must train as the plain model does."""
    model = like_one_process(build, lambda m, r: steps(m, r, loss, count=1), rules)
    return all(each.cached for each in regraft.report(model).compiles)


def test_a_graph_serves_other_weights_sizes_and_rules():
    def longer(model, generator):
        return model(torch.randn(9, WIDTH, generator=generator)).square().mean()

    assert not is_cached(stack)
    assert is_cached(stack)
    assert is_cached(lambda: (stack(), stack())[1], longer, ["ddp", "simplify"])


def frozen():
    (model := Pair()).a.requires_grad_(False)
    return model


def tied():
    model = Pair()
    model.b.weight = model.a.weight
    return model


def hooked():
    (model := Pair()).a.register_forward_hook(lambda module, given, result: 2 * result)
    return model


def test_each_change_of_the_model_is_a_miss():
    def scaled(factor):
        return lambda: Pair(lambda m, x: m.a(x) * m.factor, factor=factor)

    def with_constant(number):
        return lambda: Pair(lambda m, x: m.a(x) * torch.tensor([number] * WIDTH))

    builds = [Pair, frozen, tied, hooked, scaled(2.0), scaled(3.0), scaled(3)]
    builds += [with_constant(1.0), with_constant(2.0)]
    builds += [lambda: Pair(b=nn.Linear(WIDTH, 3)), lambda: Pair(b=nn.Linear(WIDTH, WIDTH, False))]
    assert not any(map(is_cached, builds))
    assert all(map(is_cached, builds[-4:]))


def test_a_changed_source_file_is_a_miss(tmp_path):
    def written(function):
        (file := tmp_path / "own.py").write_text(f"forward = lambda m, x: m.a(x).{function}()")
        return lambda: Pair(runpy.run_path(file)["forward"])

    assert [is_cached(written(name)) for name in ("sin", "cos", "sin")] == [False, False, True]


def test_a_changed_backward_is_a_miss():
    def with_function(slope):
        class Own(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x.clone())
            backward = staticmethod(lambda context, gradient: gradient * slope)

        return lambda: Pair(lambda m, x: Own.apply(m.a(x)))

    def with_operator(slope):
        own = torch.library.custom_op("testing::own", torch.clone, mutates_args=(), schema=SCHEMA)
        own.register_fake(torch.empty_like)
        own.register_autograd(lambda context, gradient: gradient * slope)
        return lambda: Pair(lambda m, x: own(m.a(x)))

    for build in (with_function, with_operator):
        assert not any(is_cached(build(slope)) for slope in (2.0, 3.0))


SCHEMA = "(Tensor x) -> Tensor"


def test_each_change_of_a_setting_or_a_version_is_a_miss(monkeypatch):
    def attending():
        def forward(m, x):
            return nn.functional.scaled_dot_product_attention(*[m.a(x)[None, None]] * 3)

        return Pair(forward)

    assert [is_cached(attending) for _ in range(2)] == [False, True]
    assert not is_cached(attending, torch.autocast("cpu")(squared))
    assert not is_cached(attending, sdpa_kernel(SDPBackend.MATH)(squared))
    with torch._functorch.config.patch(cse=False):
        assert not is_cached(attending)
    for owner, name in ((torch.version, "git_version"), (graph_cache, "VERSION")):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, "another")
            patch.setattr(graph_cache, "_installation", graph_cache._installation.__wrapped__)
            assert not is_cached(attending)
    assert is_cached(attending)


def test_a_rule_of_the_forward_stage_is_a_miss(tmp_path):
    for name in ("cos", "sin"):
        rule = f"rule r: aten.tanh(x) => aten.{name}(x)"
        (tmp_path / "own.rules").write_text(f"stage forward\n{rule}")
        model = regraft.compile(Pair(), [tmp_path / "own.rules"])
        squared(model, None)
        assert f"= aten.{name}(" in regraft.report(model).graphs[0].partition("backward:")[0]
        assert not regraft.report(model).compiles[0].cached


def test_a_damaged_entry_is_a_miss_and_is_mended(folder):
    is_cached(frozen)
    (other,) = folder.iterdir()
    is_cached()
    (entry,) = set(folder.iterdir()) - {other}
    whole = entry.read_bytes()
    text, middle = gzip.decompress(whole), len(whole) // 2
    flipped = whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
    unreadable = [gzip.compress(own) for own in (text[:-9], text.replace(b"aten.", b"atom."))]
    for damaged in (b"", whole[:middle], flipped, other.read_bytes(), *unreadable):
        entry.write_bytes(damaged)
        assert not is_cached()
    assert is_cached()


def test_a_folder_that_cannot_be_written_or_is_switched_off(folder, monkeypatch, caplog):
    monkeypatch.setenv("REGRAFT_CACHE_MIB", "0")
    assert not is_cached()
    assert not folder.exists()
    monkeypatch.setenv("REGRAFT_CACHE_MIB", "1GB")
    with pytest.raises(regraft.Error, match="REGRAFT_CACHE_MIB must be a whole number"):
        is_cached()
    monkeypatch.delenv("REGRAFT_CACHE_MIB")
    folder.touch()
    assert not is_cached()
    assert "cannot keep a traced graph" in caplog.text


def key(number):
    return f"{number:064x}"


def die_while_writing(folder):
    def half(path, content):
        with path.open("wb") as file:
            file.write(content[: len(content) // 2])
        os.kill(os.getpid(), signal.SIGKILL)

    Path.write_bytes = half
    Store(folder, 1 << 20).write(key(1), b"new")


def test_a_kill_while_an_entry_is_written_leaves_the_old_one(folder):
    (store := Store(folder, 1 << 20)).write(key(1), b"old")
    job = multiprocessing.get_context("forkserver").Process(target=die_while_writing, args=[folder])
    job.start()
    job.join()
    assert (job.exitcode, store.read(key(1))) == (-signal.SIGKILL, b"old")
    (draft,) = folder.glob("*.draft")
    os.utime(draft, (0, 0))
    store.write(key(1), b"new")
    assert (store.read(key(1)), draft.exists()) == (b"new", False)


def write_and_read(rank, folder):
    store = Store(folder, 20_000)
    for turn in range(200):
        store.write(key(turn % 7), bytes([rank]) * 100 + os.urandom(5000))
        found = store.read(key((turn + rank) % 7))
        assert found is None or (len(found), len(set(found[:100]))) == (5100, 1)


def test_jobs_share_the_folder(folder):
    torch.multiprocessing.start_processes(write_and_read, [folder], 3, start_method="forkserver")
    assert 0 < sum(file.stat().st_size for file in folder.iterdir()) <= 20_000


def test_the_entries_that_were_used_longest_ago_go(folder):
    store = Store(folder, 3500)
    for number in range(3):
        store.write(key(number), os.urandom(1000))
        os.utime(folder / f"{key(number)}.gz", (number, number))
    (folder / "notes.txt").write_text("the user's " * 1000)
    store.read(key(0))
    store.write(key(3), os.urandom(1000))
    assert [number for number in range(4) if store.read(key(number))] == [0, 2, 3]
    assert (folder / "notes.txt").exists()
