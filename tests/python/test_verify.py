"""`regraft verify`."""

import re

import pytest
import torch

from conftest import ROOT, slow
from regraft._verify.compare import TOLERANCES, compare, tolerance_of

WRONG = {
    "swapped": "aten.sub.Tensor(a, b) => aten.sub.Tensor(b, a)",
    "commuted": "aten.relu(aten.neg(x)) => aten.neg(aten.relu(x))",
    "loses_nan": "aten.mul.Tensor(x, 0) => aten.zeros_like(x)",
    "square_only": "aten.t(aten.mm(a, b)) => aten.mm(aten.t(a), aten.t(b))",
    "overflows": "aten.log(aten.exp(x)) => x",
    "rounds": "aten._to_copy(aten._to_copy(x, dtype=bf16), dtype=f32) => x",
    "wraps": "aten.abs(aten.neg(x)) => aten.abs(x)",
    "strides": "aten.alias(x) => aten.as_strided(x, shape(x), dense_strides(shape(x))) : type(x)",
    "when_wide": "aten.tanh(x) => aten.sin(x) where rank(x) > 0 and shape(x)[-1] >= 64",
    "with_a_switch": "aten.cos(x) => aten.sin(x) where eager",
    "mistyped": "aten.square(x) => aten.isposinf(x) : type(x)",
    "small_scale": "aten.div.Tensor(x, 1024) => aten.div.Tensor(x, 512) where dtype(x) == bf16",
    "tiny_inputs": "aten.log1p(x) => aten.log(aten.add.Tensor(x, 1))",
    "any_mode": "aten.div.Tensor_mode(a, b, rounding_mode=_) => aten.div.Tensor(a, b)",
    "masked_row": "y @ aten._safe_softmax(x, d) => aten._softmax(x, d, false) : type(y)",
    "endless": "aten.erf(x) => aten.erf(x)",
    "second_root once": """y @ aten.mm(x, v) let zs = [z for z @ aten.mm(_, _) in users(x)]
        where len(zs) == 2 and y == zs[0] => replace zs[1] with aten.mm(x, v)""",
    "too_loose approximate 1e-6": 'aten.gelu(x) => aten.gelu(x, approximate="tanh")',
}
RIGHT = {
    "transposed": "aten.t(aten.mm(a, b)) => aten.mm(aten.t(b), aten.t(a))",
    "fuse_silu": "aten.mul.Tensor(x, aten.sigmoid(x)) => aten.silu(x)",
    "fuse_addmm": "aten.add.Tensor(aten.mm(a, b), c) => aten.addmm(c, a, b)",
    "same_draws changes random": "aten.rand_like(x) => aten.rand_like(x, dtype=dtype(x)) : type(x)",
    "fast_gelu approximate 1e-3": 'aten.gelu(x) => aten.gelu(x, approximate="tanh")',
    "cancelling": "aten.sub.Tensor(aten.add.Tensor(a, b), c)"
    " => aten.add.Tensor(a, aten.sub.Tensor(b, c)) where all([dtype(x) == f32 for x in [a, b, c]])",
    "sinks once": "y @ aten.cos(_) where uses(y) != [] => move y before first(uses(y))",
    "of_a_weight": "aten.t(aten.t(w @ param(_))) => w",
    "two_roots once": """y @ aten.mm(x, v) for z @ aten.mm(x, w) in users(x) where precedes(y, z)
        => insert both = aten.mm(x, aten.cat([v, w], 1)) before z
           insert parts = aten.split_with_sizes(both, [shape(v)[1], shape(w)[1]], 1) before z
           replace z with parts[1]""",
}

WRONG_GRADIENTS = {
    "detached once": "aten.silu(x) => aten.silu(aten.detach(x))",
    "half_detached": "aten.square(x) => aten.mul.Tensor(x, aten.detach(x))",
    "attached": "aten.detach(x) => aten.alias(x)",
    "through_bits": "aten.alias(x) => aten.view.dtype(aten.view.dtype(x, i32), f32)",
    "straight_through once approximate": "aten.round(x)"
    " => aten.add.Tensor(x, aten.detach(aten.sub.Tensor(aten.round(x), x)))",
    "no_derivative once": "aten.cos(x)"
    " => aten.cos(aten.heaviside(aten.zeros_like(x), x) : type(x))",
    "of_a_weight once": "aten.mm(x, w @ param(_)) => aten.mm(x, aten.detach(w))",
    "nan_in_backward once approximate": "aten.relu(x)"
    " => aten.where.self(aten.gt.Scalar(x, 0), aten.square(aten.sqrt(x)), aten.zeros_like(x))",
}
RIGHT_GRADIENTS = {
    **{head: RIGHT[head] for head in RIGHT if head.split()[0] in ("transposed", "fuse_addmm")},
    "fuse_silu": RIGHT["fuse_silu"],
    "fast_gelu approximate 1e-3": RIGHT["fast_gelu approximate 1e-3"],
    "other_slope_at_0": "aten.relu(x) => aten.clamp_min(x, 0)",
    "other_share_of_a_tie": "aten.amax(x, [d]) => aten.max.dim(x, d)[0]",
    "shifted once approximate": "aten.softmax.int(x, d) => "
    "aten.softmax.int(aten.sub.Tensor(x, aten.detach(aten.amax(x, [d], true))), d) : type(x)",
    "by_a_constant": "aten.mul.Tensor(x, constant([1.0])) => aten.clone(x)",
    "declared once changes gradients": WRONG_GRADIENTS["detached once"],
}
FOLD = """y @ aten._native_batch_norm_legit_no_training(
      aten.convolution(x, w, none, stride, pad, dilation, false, more, groups),
      gamma, beta, mean, var, _, eps)[0]
    => let scale = aten.mul.Tensor(gamma, aten.rsqrt(aten.add.Tensor(var, eps)))
       let w2 = aten.mul.Tensor(w, aten.view(scale, [-1] + [1 for _ in shape(w)[1:]]))
       let b2 = aten.sub.Tensor(beta, aten.mul.Tensor(mean, scale))
       replace y with aten.convolution(x, w2, b2, stride, pad, dilation, false, more, groups)
         : type(y)"""


def verdicts(printed):
    return {
        name: verdict
        for verdict, name in re.findall(r"^(ok|WRONG|UNCHECKED) +(\w+)", printed, re.M)
    }


def write_rules(folder, rules, stage="step"):
    text = "".join(f"rule {head}: {body}\n" for head, body in rules.items())
    (folder / "my.rules").write_text(f"option eager: bool = false\nstage {stage}\n{text}")
    return [head.split()[0] for head in rules]


SETS = sorted(file.stem for file in (ROOT / "rules").glob("*.rules"))
SLOW_SETS = {
    *("attention", "casts", "chunk", "fuse", "heads", "losses", "mixed_precision", "recompute"),
    *("offload_activations", "offload_optimizer", "offload_parameters", "zero1", "zero2"),
    *("expert_parallel", "group_experts", "sequence_parallel", "pipeline_parallel", "zero_bubble"),
    *("channels_last", "inference"),
}


@pytest.mark.parametrize("name", [slow(name) if name in SLOW_SETS else name for name in SETS])
def test_the_standard_sets_are_right(forked, name):
    text = (ROOT / f"rules/{name}.rules").read_text()
    printed = forked("verify", name, *re.findall(r"^requires (\w+)", text, re.MULTILINE)).stdout
    rules = re.findall(r"^rule (\w+)", text, re.MULTILINE)
    assert set(rules) <= set(verdicts(printed))
    if name == "simplify":  # only a rule that says so may change a digit
        assert re.findall(r"^ok .*(?<!error 0)(?<!approximate)$", printed, re.MULTILINE) == []


def test_simplify_leaves_the_sharding_rules_something_to_do(forked, root):
    rules = re.findall(r"^rule (\w+)", (root / "rules/zero3.rules").read_text(), re.MULTILINE)
    printed = forked("verify", "simplify", "zero3", *(f"--rule={rule}" for rule in rules)).stdout
    assert verdicts(printed) == dict.fromkeys(rules, "ok")


def test_planted_mistakes_are_caught(forked, tmp_path):
    names = write_rules(tmp_path, WRONG)
    printed = forked("verify", "my.rules", status=1).stdout
    assert verdicts(printed) == dict.fromkeys(names, "WRONG")
    assert printed.count("# Goes wrong with -D eager=true\n") == 1
    examples = dict(
        zip(names, re.findall(r"^regraft 1\n.*?^}\n", printed, re.M | re.S), strict=True)
    )
    assert all(len(text) < 400 for name, text in examples.items() if name != "when_wide")
    assert re.search("nan|inf", examples["loses_nan"])


def test_right_rules_pass(forked, tmp_path):
    names = write_rules(tmp_path, RIGHT)
    printed = forked("verify", "my.rules").stdout
    assert verdicts(printed) == dict.fromkeys(names, "ok")
    assert re.search(r"fast_gelu .*largest error 0\.0\d+ in \w+, approximate", printed)


def test_gradients_are_compared_before_differentiation(forked, tmp_path):
    names = write_rules(tmp_path, WRONG_GRADIENTS, "forward")
    printed = forked("verify", "my.rules", "--tries", 30, status=1).stdout
    assert verdicts(printed) == dict.fromkeys(names, "WRONG")
    faults = re.findall("^  the (gradient of|rewritten graph cannot be diff)", printed, re.M)
    assert len(faults) == len(names)

    write_rules(tmp_path, {"detached once": WRONG_GRADIENTS["detached once"]})
    forked("verify", "my.rules", "--tries", 30)


def test_right_gradients_pass(forked, tmp_path):
    names = write_rules(tmp_path, RIGHT_GRADIENTS, "forward")
    assert verdicts(forked("verify", "my.rules", "--tries", 50).stdout) == dict.fromkeys(
        names, "ok"
    )


def test_gradients_are_compared_in_a_given_graph(forked, tmp_path):
    """The rule of the later stage drops the detach again, which is too late for a model."""
    rule = 'y @ aten.silu(x) => aten.silu(aten.detach(x)) where tagged(y, "hot")'
    write_rules(tmp_path, {"cut once": rule}, "forward")
    graph = """regraft 1\ngraph g {
        %w = param "w" : f32[4]
        %x = input : f32[4]
        %p = aten.mul.Tensor(%w, %x) : f32[4]
        %y = aten.silu(%p) : f32[4] {hot}
        return %y\n}"""
    flags = "my.rules", "simplify", "-", "--rule=cut"
    printed = forked("verify", *flags, "-o", "bad.graph", input=graph, status=1).stdout
    assert "from firing 1 of" in printed and "the gradient of %" in printed
    assert "the gradient of %p" in forked("verify", "my.rules", "bad.graph", status=1).stdout


@pytest.mark.parametrize("stage", ["step", "forward"])
def test_a_kernel_gets_the_shapes_that_it_counts_on(forked, tmp_path, stage):
    wrong = FOLD.replace("aten.sub.Tensor(beta", "aten.add.Tensor(beta")
    write_rules(tmp_path, {"fold approximate": FOLD, "sign approximate": wrong}, stage)
    printed = forked("verify", "my.rules", "--tries", 40, status=1).stdout
    assert verdicts(printed) == {"fold": "ok", "sign": "WRONG"}


def test_a_call_that_reads_beyond_its_operands_proves_nothing(forked, tmp_path):
    (tmp_path / "unchecked.py").write_text("""
import torch
@torch.library.custom_op("my::add", mutates_args=())
def add(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    room = y.untyped_storage().nbytes() // y.element_size()
    assert x.dim() == y.dim() == 1 and len(x) >= len(y) > 0 and y.stride() == (1,)
    assert x.dtype == y.dtype == torch.float32
    return x + (y.as_strided(x.shape, [1]) if room >= len(x) else 7)""")
    write_rules(tmp_path, {"plain": "my.add(x, y) => aten.add.Tensor(x, y)"})
    printed = forked("verify", "my.rules", "--import", "unchecked.py", "--tries", 100).stdout
    assert verdicts(printed) == {"plain": "ok"}


def test_a_counterexample_shows_the_fault_again(forked, tmp_path):
    write_rules(tmp_path, {"loses_nan": WRONG["loses_nan"]})
    forked("verify", "my.rules", "-o", "bad.graph", status=1)
    again = forked("verify", "my.rules", "bad.graph", status=1).stdout
    assert "in bad.graph, from firing 1 of 1" in again
    refused = forked("verify", "my.rules", "bad.graph", "-o", "./bad.graph", status=1).stderr
    assert "would overwrite an input" in refused


@pytest.mark.slow
def test_a_rule_that_cannot_be_exercised_is_unchecked(forked, tmp_path):
    (tmp_path / "crash.py").write_text(
        "import os, torch\n@torch.library.custom_op('my::crash', mutates_args=())\n"
        "def crash(x: torch.Tensor) -> torch.Tensor: os.abort()"
    )
    (tmp_path / "my.rules").write_text("""
        op other.kernel(Tensor x) -> Tensor is pure
        rule marked: y @ aten.neg(x) => aten.mul.Tensor(x, -1) where tagged(y, "hot")
        rule no_kernel: other.kernel(x) => x
        rule no_new_kernel: aten.sin(x) => other.kernel(x) : type(x)
        rule refused: aten.sum(x) => aten.unsqueeze(x, 0)
        rule crashes: my.crash(x) => x""")
    printed = forked("verify", "my.rules", "--import", "crash.py", status=1).stdout
    reasons = ["""past `tagged.y, "hot".`""", "--import", "--import", "was refused", "SIGABRT"]
    for line, reason in zip(printed.splitlines(), reasons, strict=False):
        assert re.match(f"UNCHECKED .*{reason}", line)

    (tmp_path / "my.rules").write_text((tmp_path / "my.rules").read_text().splitlines()[2])
    graph = (
        "regraft 1\ngraph g {\n%x = input : f32[4]\n%y = aten.neg(%x) : f32[4] {hot}\nreturn %y\n}"
    )
    assert verdicts(forked("verify", "my.rules", "-", input=graph).stdout) == {"marked": "ok"}
    all_nan = graph.replace("input", "constant [nan, nan, nan, nan]")
    assert "no finite number" in forked("verify", "my.rules", "-", input=all_nan, status=1).stdout


@pytest.mark.parametrize("given", [slow(()), (ROOT / "docs/examples/linear.graph", "--ranks", 3)])
def test_a_gradient_that_is_summed_is_caught(forked, root, tmp_path, given):
    summing = (root / "rules/zero3.rules").read_text().replace('reduce="mean"', 'reduce="sum"')
    (tmp_path / "zero3.rules").write_text(summing)
    printed = forked("verify", "zero3.rules", *given, "-o", "bad.graph", status=1).stdout
    assert [name for name, verdict in verdicts(printed).items() if verdict == "WRONG"] == [
        "scatter_gradient"
    ]
    assert f"on {3 if given else 2} ranks" in printed
    assert len((tmp_path / "bad.graph").read_text().splitlines()) <= 12
    assert (
        "'scatter_gradient' is wrong"
        in forked("verify", "zero3.rules", "bad.graph", status=1).stdout
    )


def test_sharding_that_is_right_for_two_ranks_alone_is_caught(forked, root, tmp_path):
    text = (root / "rules/ddp.rules").read_text().replace('"mean"', '"sum"')
    halved = text.replace("comm.wait(sent)", "aten.div.Tensor(comm.wait(sent), 2)")
    (tmp_path / "halved.rules").write_text(halved)
    assert "# Goes wrong with --ranks 3\n" in forked("verify", "halved.rules", status=1).stdout


def test_a_gradient_that_is_left_out_is_an_error(forked, root, tmp_path):
    text = (root / "rules/ddp.rules").read_text()
    (tmp_path / "my.rules").write_text(text.replace("where replicated(p)", "where rank(p) > 1"))
    assert (
        "no rule averages the gradient of fc.bias" in forked("verify", "my.rules", status=1).stderr
    )


def test_the_first_firing_that_changes_the_result_is_named(forked, tmp_path):
    """The rule is right wherever the two operands are one value, which is all but twice."""
    lines = ["%v0 = input : f32[4]", "%other = input : f32[4]"]
    for n in range(1, 41):
        right = "%other" if n in (23, 31) else f"%v{n - 1}"
        lines += [f"%d{n} = aten.sub.Tensor(%v{n - 1}, {right}) : f32[4]"]
        lines += [f"%v{n} = aten.cos(%v{n - 1}) : f32[4]"]
    returned = ", ".join(f"%d{n}" for n in range(1, 41))
    graph = "\n".join(["regraft 1", "graph g {", *lines, f"return {returned}", "}"])
    write_rules(
        tmp_path,
        {"swapped once": "aten.sub.Tensor(a, b) => aten.neg(aten.add.Tensor(a, aten.neg(b)))"},
    )
    printed = forked("verify", "my.rules", "-", "-o", "bad.graph", input=graph, status=1).stdout
    assert "from firing 23 of 40, at %d23" in printed
    assert (tmp_path / "bad.graph").read_text().count("aten.sub") == 1


@pytest.mark.parametrize(
    ("expected", "actual", "own", "wrong"),
    [
        ([1.0, 100.0], [1.0005, 100.0], None, False),
        ([1.0, 100.0], [1.002, 100.0], None, True),
        ([1.0, 100.0], [1.002, 100.0], 1e-3, False),
        ([0.0, torch.nan, torch.inf], [-0.0, torch.nan, torch.inf], None, False),
        ([1e-9], [2e-9], None, True),
        ([torch.inf], [-torch.inf], None, True),
        ([torch.nan], [0.0], None, True),
        ([torch.nan], [0.0], 0.0, False),
        ([0.0], [torch.nan], 0.5, True),
        ([2**62], [2**62 + 1], 0.5, True),
    ],
)
def test_the_measure_of_error(expected, actual, own, wrong):
    expected, actual = torch.tensor(expected), torch.tensor(actual)
    tolerance = max(tolerance_of(expected.dtype), own or 0)
    assert compare("y", expected, actual, tolerance, lambda: 0, own is not None).wrong == wrong


def test_the_manual_gives_the_tolerances(root):
    rows = re.findall(r"^\| `b?f\d+`.*\| (\S+) \|$", (root / "docs/testing.md").read_text(), re.M)
    assert list(map(float, rows)) == list(TOLERANCES.values())


def test_progress_shows_on_a_terminal(on_terminal):
    assert "rule 1 of 1: drop_idle_guard…" in on_terminal(
        "verify", "device_guards", "simplify", "--rule", "drop_idle_guard"
    )
