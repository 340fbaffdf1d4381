"""Transformers' `generate` on a sharded model."""

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

import regraft
from conftest import slow
from models import VOCABULARY, llama, next_token
from ranks import compiled, like_one_process, on_ranks, steps


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def lora():
    config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(llama(), config)


def texts_of_other_lengths(model, ranks):
    rank, texts = dist.get_rank(), []
    prompt = torch.tensor([[3, 4, 5, 6][: 2 + rank]])
    for settings in ({"use_cache": True}, {"use_cache": False}, {"num_beams": 2}):
        made = model.eval().generate(
            input_ids=prompt, max_new_tokens=1 + 2 * rank, return_dict_in_generate=True, **settings
        )
        cache = made.past_key_values
        texts.append((made.sequences, cache.get_seq_length() if cache else 0))
    return texts


def end_at_different_times(build):
    for budget in ("auto", "min"):
        model = like_one_process(build, texts_of_other_lengths, options={"memory_budget": budget})
        assert not regraft.report(model).compiles


@pytest.mark.parametrize("build", [llama, t5, lora])
def test_ranks_end_at_different_times_and_nothing_is_compiled(build):
    on_ranks(2, end_at_different_times, build)


def gathers_of(model):
    with torch.profiler.profile() as profile:
        model.generate(torch.tensor([[3, 4]]), min_new_tokens=4, max_new_tokens=4)
    return sum(event.name == "_Unshard" for event in profile.events())


def gather_by_the_budget():
    count = len(list(llama().parameters()))
    whole = sum(parameter.nbytes for parameter in llama().parameters())
    for budget, is_once in ((4 * whole, True), (3 * whole, False), ("min", False)):
        found = gathers_of(compiled(llama(), ["zero3", "schedule"], memory_budget=budget))
        assert found == count if is_once else found >= 4 * count


def test_weights_are_gathered_once_where_the_budget_has_room():
    on_ranks(2, gather_by_the_budget)


def keep_the_weights():
    count = len(list(llama().parameters()))
    model = compiled(llama(), ["zero3", "schedule"]).eval()
    assert [gathers_of(model), gathers_of(model)] == [count, 0]
    if dist.get_rank() == 1:
        model.lm_head.weight.to_local().data.mul_(2)
    assert [gathers_of(model), gathers_of(model.train()), gathers_of(model)] == [count, 0, count]


def test_an_evaluated_model_gathers_again_only_when_a_weight_has_changed():
    on_ranks(2, keep_the_weights)


def follow_training():
    def loop(model, ranks):
        scores = []
        for _ in range(2):
            with torch.inference_mode():
                settings = {"return_dict_in_generate": True, "output_scores": True}
                made = model.eval().generate(torch.tensor([[3, 4]]), max_new_tokens=2, **settings)
            scores.append(made.scores)
            steps(model.train(), ranks, next_token, count=1)
        return scores

    like_one_process(lambda: llama(layers=1), loop)


@pytest.mark.slow
def test_it_sees_the_weights_of_the_latest_step():
    on_ranks(2, follow_training)


def write_a_weight():
    (model := llama()).model.embed_tokens.max_norm = 1e-3
    with pytest.raises(regraft.Error, match=r"has written model\.embed_tokens\.weight"):
        compiled(model, ["zero3", "schedule"]).generate(torch.tensor([[3]]), max_new_tokens=1)


def test_a_write_to_a_gathered_weight_is_not_lost_in_silence():
    on_ranks(2, write_a_weight)


def on_split_weights(budget):
    def loop(model, _):
        return model.eval().generate(torch.tensor([[3, 4]]), max_new_tokens=3)

    mesh = dist.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    rules, options = ["tensor_parallel", "schedule"], {"memory_budget": budget}
    like_one_process(lambda: llama(inner=28, layers=1), loop, rules, options, sharing=2, mesh=mesh)


@pytest.mark.parametrize("budget", ["auto", slow("min")])
def test_under_tensor_parallelism(budget):
    on_ranks(2, on_split_weights, budget)
