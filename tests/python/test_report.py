"""What `regraft.report` tells, on a screen, on a page and in an error."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import regraft
from models import Pair
from ranks import compiled, on_ranks

WIDTH, ROWS, LAYERS = 64, 512, 3
ACTIVATION, WEIGHT = 4 * ROWS * WIDTH, 4 * WIDTH * WIDTH
MARKUP = '</title><img src=x onerror="window_hit=1"> &amp; é'


def network(name="layers"):
    layers = (nn.Sequential(nn.Linear(WIDTH, WIDTH, False), nn.Tanh()) for _ in range(LAYERS))
    (model := nn.Sequential()).add_module(name, nn.Sequential(*layers))
    return model


def train(model, count=4):
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(count):
        model(torch.randn(ROWS, WIDTH)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def tell():
    for budget, fate in (("auto", "gathered once and kept"), ("min", "gathered again")):
        model = compiled(network(), ["zero3", "schedule"], memory_budget=budget)
        assert "No training step" in str(regraft.report(model))
        optimizer = train(model)
        with torch.no_grad():
            model(torch.randn(2, WIDTH))
        if dist.get_rank() == 1:
            continue  # it never communicates
        told = regraft.report(model)
        lines = str(told).splitlines()
        assert len(lines) <= 40 and max(map(len, lines)) <= 100
        assert "2 ranks" in lines[0] and "zero3, schedule" in lines[0] and budget in lines[0]
        assert any(fate in line and "layers.*" in line for line in lines)
        state = sum(each["step"].nbytes for each in optimizer.state.values())
        resident = "parameters and optimizer state"
        assert told.planned.by_kind[resident] == 3 * LAYERS * WEIGHT // 2
        assert told.measured.by_kind[resident] == 3 * LAYERS * WEIGHT // 2 + state
        for course in (told.planned, told.measured):
            assert course.by_kind["activations"] == (LAYERS + 1) * ACTIVATION
            assert course.by_module["layers.*.1"] >= LAYERS * ACTIVATION
            assert course.peak_bytes == max(live for _, live in course.memory)
        assert 0.8 * told.planned.peak_bytes < told.measured.peak_bytes < told.planned.peak_bytes
        assert 0 < told.outside_seconds < told.step_seconds
        assert told.measured.exposed_seconds > 0 and told.measured.compute_seconds > 0
        assert "add the set recompute" in told.advice[-1]


def test_one_screen_has_the_plan_beside_what_was_measured():
    on_ranks(2, tell)


def test_it_tells_what_is_recomputed_and_offloaded(tmp_path):
    model = nn.Sequential(*(Pair(lambda m, x: m.b(m.a(x).sin().cos())) for _ in range(3)))
    rules = ["recompute", "offload_parameters"]
    compiled(model, rules, memory_budget="min", offload_dir=tmp_path, min_offload_bytes=0)
    model(torch.randn(ROWS, 5)).sum().backward()
    told = regraft.report(model)
    assert told.activations["recomputed"] and "0.a.weight" in told.weights["offloaded"]
    assert "activations are recomputed" in str(told)


def test_a_step_of_several_graphs_is_told_as_one():
    def broken(model, x):
        x = model.a(x).tanh()
        torch._dynamo.graph_break()
        return model.b(x).tanh().sum()

    (model := compiled(Pair(broken), []))(torch.randn(ROWS, 5)).backward()
    told = regraft.report(model)
    assert len(told.compiles) == 2 and "Not compiled" in str(told)
    for course in (told.planned, told.measured):
        assert course.peak_bytes == pytest.approx(4 * 4 * ROWS * 5, rel=0.05)


def test_the_page_draws_the_step_and_keeps_names_as_text(browser, tmp_path):
    train(model := compiled(network(MARKUP), []), 2)
    regraft.report(model).save(file := tmp_path / "report.html")
    browser.get(file.as_uri())
    for figure in ("measured", "planned"):
        curve = browser.find_element("css selector", f"#{figure} path.memory").size
        assert curve["width"] > 900 and curve["height"] > 100
        assert len(browser.find_elements("css selector", f"#{figure} rect.compute")) > LAYERS
    assert f"{MARKUP}.0.0.weight" in browser.find_element("tag name", "body").text
    assert not browser.find_elements("tag name", "img") and browser.get_log("browser") == []


@torch.library.custom_op("test_report::exhaust", mutates_args=())
def exhaust(x: torch.Tensor, on_gpu: bool) -> torch.Tensor:
    if on_gpu:
        raise torch.OutOfMemoryError("CUDA out of memory.")
    return x + torch.empty(2**50)[0]


exhaust.register_fake(lambda x, _: torch.empty_like(x))


@pytest.mark.parametrize(("on_gpu", "trains"), [(False, True), (True, True), (True, False)])
def test_an_error_for_want_of_memory_carries_the_plan(on_gpu, trains):
    model = compiled(Pair(lambda m, x: m.a(x) * exhaust(x, on_gpu)), [])
    with pytest.raises(torch.OutOfMemoryError if on_gpu else RuntimeError) as raised:
        torch.set_grad_enabled(trains)(model)(torch.randn(ROWS, 5))
    (message,) = raised.value.args
    assert ("CUDA out of memory." if on_gpu else "can't allocate memory") in message
    assert "planned" in message and "Most memory goes to" in message


def test_an_accumulation_of_two_has_a_step_time():
    model = compiled(network(), ["zero3", "schedule"])
    for _ in range(4):
        with regraft.no_sync(model):
            model(torch.randn(2, WIDTH)).sum().backward()
        model(torch.randn(2, WIDTH)).sum().backward()
        model.zero_grad()
    assert regraft.report(model).step_seconds > 0
