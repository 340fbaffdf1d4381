"""Holds the ATen dialect against the real kernels and their meta functions."""

import itertools
import re

import pytest
import torch

import models
import regraft
from aten_samples import Draws, program_calls
from conftest import slow
from regraft._cli.generate_aten import aten_dialect
from regraft._compat import private
from regraft._compat.signatures import find_operator
from type_claims import SIGNATURES, TYPED, claims_for, disagreements, run

# Random arguments seldom suit these, or their kernels trust what the arguments hold.
NEED_PROGRAMS = re.compile(
    r".*(backward|conv[_o\d]|pool|upsample|_norm|embedding|gather|index|scatter|loss|entropy|attention"
    r"|split_with|split.sizes|pad|baddbmm|linear|grouped|aten\.mv|dot|where|masked).*"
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


@pytest.mark.parametrize("seeds", [range(12), slow(range(12, 200))], ids=["few", "many"])
@pytest.mark.parametrize("name", sorted(TYPED - ON_GPUS))
def test_type_rule(name, seeds):
    """It covers a fair share of the valid calls, and is right in all that it says."""
    cases = samples_of(name, seeds)
    claims = claims_for(name, cases)
    assert "\n".join(list(disagreements(name, claims, len(seeds)))[:4]) == ""
    valid, typed = (
        sum(getattr(c, field) is not None for c in claims) for field in ("actual", "types")
    )
    assert typed >= max(valid / 5, 1), "give it samples in aten_samples.py"


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_every_operator_of_the_test_models_has_a_type_rule(name):
    ids = torch.ones(2, 5, dtype=torch.int64)
    graph = regraft.capture(getattr(models, name)(), input_ids=ids, labels=ids)
    assert set(re.findall(r" = ((?:aten|prims)\.[\w.]+)\(", graph)) - TYPED == set()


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
