"""Holds the ATen dialect against the real kernels and their meta functions."""

import itertools
import re
from collections import defaultdict

import pytest
import torch

import models
import regraft
from aten_samples import Draws, program_calls, pytorchs_calls
from conftest import slow
from regraft._api import capture_stage
from regraft._cli.generate_aten import aten_dialect
from regraft._compat import private
from regraft._compat.signatures import find_operator
from regraft._config.rules import load_rules
from regraft._fx.fake_types import types_of_call
from regraft._fx.writer import Types
from regraft._ir.terms import TensorType, Value
from type_claims import (
    DESCRIBED,
    SIGNATURES,
    TYPED,
    all_agree,
    as_term,
    ask,
    claims_for,
    disagreements,
    is_expressible,
    run,
)

# Random arguments seldom suit these, or their kernels trust what the arguments hold.
NEED_PROGRAMS = re.compile(
    r".*(backward|conv[_o\d]|pool|upsample|(?<!vector)_norm|embedding|gather|index|scatter|loss|entropy|attention"
    r"|split_with|split.sizes|pad|baddbmm|linear|grouped|aten\.mv|dot|where|masked|one_hot).*"
)
ON_GPUS = {
    name for name in TYPED if re.search(r"_(flash|cudnn|efficient)_attention(_backward)?$", name)
}


def test_the_signatures_are_those_of_the_installed_pytorch():
    assert aten_dialect() == SIGNATURES


def samples_of(name, seeds):
    cases = list(program_calls(seeds).get(name, []))
    if not NEED_PROGRAMS.fullmatch(name):
        formal = private.schema(find_operator(name)).arguments
        draws = (Draws(f"{seed} {n}") for seed in seeds for n in range(5))
        cases += [list(map(each.argument, formal)) for each in draws]
    return cases


@pytest.mark.parametrize("seeds", [range(8), slow(range(8, 100))], ids=["few", "many"])
@pytest.mark.parametrize("name", sorted(TYPED - ON_GPUS))
def test_type_rule(name, seeds):
    """It covers a fair share of the valid calls, and is right in all that it says."""
    cases = samples_of(name, seeds)
    claims = claims_for(name, cases)
    assert "\n".join(list(disagreements(name, claims, len(seeds) // 2))[:4]) == ""
    valid, typed = (
        sum(getattr(c, field) is not None for c in claims) for field in ("actual", "types")
    )
    assert typed >= max(valid / 5, 1), "give it samples in aten_samples.py"


@pytest.mark.parametrize("strides", [None, [1024, 16, 64, 1], [3072, 16, 192, 1]])
@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_a_gpus_attention_has_the_strides_of_its_meta_function(kernel, strides):
    operand = Value("x", TensorType("bf16", [2, 4, 16, 16], "cuda:0", strides))
    for suffix in ("", "_backward"):
        name = f"aten._scaled_dot_product_{kernel}_attention{suffix}"
        others = {"Tensor": operand, "int": 16, "float": 0.0, "bool": False}
        others["List[bool]"] = [True, True, True, False]
        arguments = [
            None if p.name == "attn_bias" else others.get(str(p.real_type))
            for p in private.schema(find_operator(name)).arguments
        ]
        meta = types_of_call(name, arguments)
        (claim,) = ask(name, [(arguments, meta)])
        assert all_agree(claim.layouts, meta)
        assert claim.layouts[0].strides is not ...
        assert claim.types is None or all_agree(claim.types, meta)


def test_what_the_engine_lets_a_kernel_have_gives_the_right_numbers():
    """An operator may get any strides, unless it is `strided` and finds them unfit."""
    wrong, checked = set(), 0
    for name, cases in program_calls(range(8)).items():
        op = find_operator(name)
        if name not in DESCRIBED or private.written_parameters(op) or NOT_COMPARABLE.search(name):
            continue
        runs = [(case, run(op, private.tree_map(tidy, case))) for case in cases]
        runs = [(case, expected) for case, expected in runs if expected is not None]
        calls = [(as_term(case, Types()), list(map(Types().of, rs))) for case, rs in runs]
        for (case, expected), claim in zip(runs, ask(name, calls), strict=True):
            if claim.layouts is None:
                continue
            checked += 1
            try:
                torch.testing.assert_close(run(op, case), expected, **LOOSELY)
            except (AssertionError, TypeError):
                wrong.add(name)
    assert sorted(wrong) == []
    assert checked > 2000


def tidy(argument):
    is_tensor = torch.is_tensor(argument)
    return argument.clone(memory_format=torch.contiguous_format) if is_tensor else argument


LOOSELY = {"rtol": 0.1, "atol": 0.1, "equal_nan": True, "check_stride": False}
# With no batch, pooling in three dimensions raises for strides that may not even be recorded.
NOT_COMPARABLE = re.compile("empty|dropout$|max_pool3d")


@pytest.mark.slow
def test_type_rules_on_the_samples_of_pytorchs_own_tests():
    calls = pytorchs_calls()
    assert len(DESCRIBED & calls.keys()) > 0.75 * len(DESCRIBED)
    found = []
    for name in sorted(DESCRIBED & calls.keys()):
        cases = list(filter(is_expressible, calls[name]))
        found += disagreements(name, claims_for(name, cases[:: len(cases) // 40 + 1]), 0)
    assert found == []


def language_model(name):
    ids = torch.ones(2, 5, dtype=torch.int64)
    private.mark_dynamic(ids, 1)
    return getattr(models, name)(), {"input_ids": ids, "labels": ids}


def image_model(name):
    layers = [
        *(torch.nn.Conv2d(3, 4, 3, padding=1), torch.nn.BatchNorm2d(4), torch.nn.ReLU()),
        *(torch.nn.MaxPool2d(2), torch.nn.Conv2d(4, 4, 3), torch.nn.GroupNorm(2, 4)),
        *(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(4, 2)),
    ]
    images = torch.randn(2, 3, 12, 12)
    private.mark_dynamic(images, 0)
    return torch.nn.Sequential(*layers), {"input": images}


@pytest.mark.parametrize("stage", ["forward", "step"])
@pytest.mark.parametrize(
    ("build", "name"),
    [(language_model, "llama"), slow(language_model, "gpt2"), (image_model, "convolutional")],
)
def test_the_rules_give_a_traced_models_types(build, name, stage):
    """With symbolic sizes, which must be spelt as tracing spells them."""
    model, inputs = build(name)
    module = load_rules([]).read("model", capture_stage(stage, model, **inputs))
    calls = defaultdict(list)
    for node in (node for graph in module.graphs() for node in module.nodes(graph)):
        if node.op.startswith(("aten.", "prims.")):
            calls[node.op].append((node.arguments, [result.type for result in node.results]))
    assert calls.keys() - TYPED == set()
    calls.pop("aten.sym_size.int", None)  # a tag, by which the answers come, cannot hold its type
    claims = [(op, claim) for op, own in calls.items() for claim in ask(op, own)]
    # Tracing knows a size to be at least 2, where a rule must allow for a slice that is cut short.
    typed = [(op, c) for op, c in claims if c.types and "min(" not in str(c.types)]
    assert [(op, c) for op, c in typed if not all_agree(c.types, c.actual)] == []
    assert [(op, c) for op, c in claims if not c.is_accepted] == []
    assert len(typed) > 0.9 * len(claims)


def test_operands_that_cannot_broadcast_are_rejected_whatever_the_annotation():
    rule = "rule r: aten.mm(x, y) => aten.add.Tensor(x, y) : type(x)"
    rules = regraft.RuleSet(["own"], texts={"own": rule})
    graph = "regraft 1\ngraph g {{\n%x = input : f32[{}, 3]\n%y = input : f32[3, 3]\n"
    graph += "%z = aten.mm(%x, %y) : f32[{}, 3]\nreturn %z\n}}"
    fired = [rules.rewrite(rules.parse(graph.format(n, n))).fired for n in (2, 3)]
    assert [counts.get("r", 0) for counts in fired] == [0, 1]


def test_operators_alias_and_write_only_as_declared():
    """Calls every operator that random arguments can satisfy."""
    checked, wrong = 0, set()
    for name, parameters, results, traits in re.findall(
        r"^op (\S+?)\((.*)\) -> (.*) is (.*)$", SIGNATURES, re.M
    ):
        op, formal = find_operator(name), private.schema(find_operator(name)).arguments
        public = not name.startswith("aten._") or "view" in name
        if not public or not SAFE.fullmatch(name):
            continue
        for seed in range(4):
            draws = Draws(seed)
            draws.dtype = torch.float32
            arguments = [draws.argument(parameter) for parameter in formal]
            inputs = [
                leaf for leaf in private.tree_leaves(arguments) if isinstance(leaf, torch.Tensor)
            ]
            versions = list(map(private.version, inputs))
            outputs = [
                leaf
                for leaf in private.tree_leaves(run(op, arguments))
                if isinstance(leaf, torch.Tensor)
            ]
            outputs = [
                output for output in outputs if output.layout == torch.strided and output.numel()
            ]
            shared = any(
                private.shares_storage(a, b) for a, b in itertools.product(inputs, outputs)
            )
            if shared and "Tensor(" not in results:
                wrong.add(f"{name} returns an alias")
            if outputs and not shared and "view" in traits:
                wrong.add(f"{name} is no view")
            if "!" not in parameters and versions != list(map(private.version, inputs)):
                wrong.add(f"{name} writes")
            checked += bool(outputs)
    assert sorted(wrong) == []
    assert checked > 1500


# Random arguments can crash kernels that trust their callers. `cov` may write its operand.
SAFE = re.compile(
    r"(?!.*(backward|conv|cov|pool|rnn|lstm|gru|quant|fbgemm|sparse|nested|mkldnn|embedding|unfold|linalg|svd|grid|pad|batch_norm|segment|stft|set_|resize|as_strided)).*"
)
