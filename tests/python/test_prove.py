"""`regraft prove` passes the standard sets, and names the node where an edited one goes wrong."""

import os
import re
import shutil
from pathlib import Path

import pytest

from conftest import ROOT

RULES = ROOT / "rules"
MODELS = RULES / "samples/models"
TIED = ROOT / "tests/golden/inputs/tied_layers.graph"
SHARD_ALL = "min_shard_bytes=0"
SAVE_ALL = f"{SHARD_ALL} memory_budget=min min_offload_bytes=0"


def job(graph, sets, options):
    path = graph if isinstance(graph, Path) else MODELS / f"{graph}.graph"
    return ["prove", path, *(f"-r{s}" for s in sets.split()), *(f"-D{o}" for o in options.split())]


# The sets that need an axis of their own, with what they require.
ON_AXES = {
    "expert_parallel": ("expert_parallel", "mesh=ep:2"),
    "pipeline_parallel": ("pipeline_parallel", "mesh=pp:2 micro_batches=2"),
    "zero_bubble": ("pipeline_parallel zero_bubble", "mesh=pp:2 micro_batches=2"),
}
# These make constants of what the host computes, and a proof runs no tensor.
FOLDING = ("constants", "onnx_simplify")


@pytest.mark.parametrize("name", [file.stem for file in sorted(RULES.glob("*.rules"))])
def test_each_standard_set_is_proved_on_the_models_that_it_takes(name, command):
    proved = 0
    for graph in sorted(MODELS.glob("*.graph")):
        words = job(graph, *ON_AXES.get(name, (name, "world=2")))
        done = command(*words, status=None)
        if name in FOLDING and "not proved" in done.stderr:
            assert re.match(r".*\n  %\w+ = constant ", done.stderr)
        elif done.returncode != 0:
            assert command("rewrite", *words[1:], status=1).stderr == done.stderr
        proved += done.stdout.startswith("proved: 2 ranks together compute")
    assert proved >= 2


@pytest.mark.parametrize(
    ("graph", "sets", "options"),
    [
        ("llama", "zero3 schedule", f"world=3 {SHARD_ALL}"),
        ("llama", "zero2 schedule mixed_precision", f"world=6 replicas=2 {SHARD_ALL}"),
        ("llama", "zero1 no_sync", f"world=2 {SHARD_ALL}"),
        ("llama", "zero1 no_sync", f"world=2 {SHARD_ALL} accumulation=finish"),
        ("autocast", "zero3", "world=2 reduce_dtype=bf16"),
        ("llama", "zero3 recompute offload_activations offload_parameters", f"world=2 {SAVE_ALL}"),
        ("wide", "zero3 chunk mixed_precision recompute", f"world=2 {SAVE_ALL} chunk_rows=5"),
        ("llama", "tensor_parallel zero3 schedule", f"world=4 replicas=2 {SHARD_ALL}"),
        ("llama", "tensor_parallel ddp", "mesh=tp:4,dp_shard:256"),
        ("llama", "sequence_parallel", "mesh=sp:4"),
        ("experts", "pipeline_parallel expert_parallel", "mesh=pp:2,ep:2 micro_batches=5"),
        (
            "llama",
            "tensor_parallel sequence_parallel zero3 schedule simplify fuse chunk recompute",
            f"mesh=dp_replicate:3,dp_shard:128,sp:2,tp:2 {SAVE_ALL} chunk_rows=1",
        ),
        ("experts", "expert_parallel zero3 schedule", f"mesh=dp_shard:2,ep:3 {SHARD_ALL}"),
        (
            TIED,
            "pipeline_parallel zero_bubble sequence_parallel zero3 schedule",
            f"mesh=pp:2,dp_shard:2,sp:2 micro_batches=6 {SHARD_ALL}",
        ),
        (
            "llama",
            "pipeline_parallel tensor_parallel zero3",
            f"mesh=pp:2,dp_shard:2,tp:2 loss_alone=true {SHARD_ALL}",
        ),
    ],
)
def test_sets_are_proved_together(graph, sets, options, command):
    assert command(*job(graph, sets, options)).stdout.startswith("proved")


DDP = ("llama", "ddp", "mesh=dp_replicate:2,dp_shard:2")
ZERO = ("llama", "zero3", f"mesh=dp_replicate:2,dp_shard:2,ep:2 {SHARD_ALL}")
BUCKETS = ("llama", "zero3 schedule", "world=2 min_shard_bytes=256")
TENSOR = ("llama", "tensor_parallel ddp", "mesh=dp_shard:2,tp:2")
SEQUENCE = ("llama", "sequence_parallel", "mesh=dp_shard:2,sp:2")
PARTS = ("parts", "split", "world=2")
CHUNK = ("wide", "chunk", "memory_budget=min chunk_rows=5")
HOLD = ("llama", "ddp no_sync", "world=2")
FINISH = ("llama", "ddp no_sync", "world=2 accumulation=finish")
PIPELINE = (TIED, "pipeline_parallel", "mesh=pp:2 micro_batches=3")
EXPERTS = ("experts", "expert_parallel", "mesh=dp_shard:2,ep:2")
ODD_EXPERTS = ("odd_experts", "expert_parallel", "mesh=ep:2")
TIMES_TWO = "it is 2 times"

# Each has the job, the set, a pattern in its text, what replaces that, and a part of the message.
MISTAKES = {
    "a sum for a mean": (DDP, "ddp", 'reduce="mean"', 'reduce="sum"', "4 times what it should be"),
    "too small a group": (
        DDP,
        "ddp",
        r"group=_holders\(p\)",
        'group="dp_shard"',
        "not averaged over dp_replicate",
    ),
    "a mean that is never read": (
        DDP,
        "ddp",
        r"redirect grad\(p\) to mean",
        "redirect grad(p) to g tag mean kept",
        "not averaged over dp_replicate and dp_shard",
    ),
    "a mean of different parts": (
        TENSOR,
        "ddp",
        r"group=_holders\(p\)",
        'group="all"',
        "the gradient of model.layers.0",
    ),
    "scattering a sum": (
        ZERO,
        "zero3",
        r'(world=_ranks\(p\), reduce=)"mean"',
        r'\1"sum"',
        "4 times what it should be",
    ),
    "replicas that are not averaged": (
        ZERO,
        "zero3",
        r"group_size\(_copies\(p\)\) > 1",
        "false",
        "not averaged over dp_replicate",
    ),
    "replicas that are added up": (
        ZERO,
        "zero3",
        r'all_reduce\(mean, reduce="mean"',
        'all_reduce(mean, reduce="sum"',
        TIMES_TWO,
    ),
    "averaging different shards": (
        ZERO,
        "zero3",
        r"group=_copies\(p\)\)",
        'group="dp_replicate,ep")',
        "the gradient of",
    ),
    "gathering from other ranks": (
        ZERO,
        "zero3",
        r"rows=rows, group=_group\(p\)",
        'rows=rows, group="dp_replicate,ep"',
        "comm.all_gather",
    ),
    "gathering again from other ranks": (
        ZERO,
        "zero3",
        r"(again = comm.wait.*)group=group",
        r'\1group="dp_replicate,dp_shard"',
        "the rule gather_again made",
    ),
    "a group of another size": (
        ZERO,
        "zero3",
        r'reduce="mean", group=_group\(p\)',
        'reduce="mean", group="ep"',
        'it is for 4 ranks, and the group "ep" has 2',
    ),
    "a bucket of sums": (
        BUCKETS,
        "bucket",
        r"(all_reduce_many.*)reduce=how",
        r'\1reduce="sum"',
        TIMES_TWO,
    ),
    "a bucket in reverse": (
        BUCKETS,
        "bucket",
        r"all_reduce_many\(_operands\(run\)",
        "all_reduce_many(reversed(_operands(run))",
        "the gradient of",
    ),
    "terms that are not added up": (
        TENSOR,
        "split",
        r"comm.wait\(comm.all_reduce\(x, group=group\)\)",
        "x",
        "one term of a sum over tp",
    ),
    "a mean for a sum": (
        TENSOR,
        "split",
        r"all_reduce\(x, group",
        'all_reduce(x, reduce="mean", group',
        "it is 1/2 times",
    ),
    "adding up over the batches": (
        TENSOR,
        "split",
        r"all_reduce\(x, group=group",
        'all_reduce(x, group="dp_shard"',
        "one term of a sum over tp",
    ),
    "a join in two blocks": (
        TENSOR,
        "tensor_parallel",
        r"comm.join\(p, dim, 1,",
        "comm.join(p, dim, 2,",
        "in other places",
    ),
    "another part of the gradient": (
        TENSOR,
        "tensor_parallel",
        r"dim, 1, _ranks, _group\) after",
        "dim, 2, _ranks, _group) after",
        "the gradient of model.layers.0",
    ),
    "sizes that are not divided": (
        TENSOR,
        "split",
        r"\[x, _sizes\(sizes, d, group\)\]",
        "[x, sizes]",
        "the rule push_through_view made",
    ),
    "a bias for each rank": (
        ("block", "tensor_parallel", "world=2"),
        "split",
        r"=> aten.add.Tensor\(aten.mm\(a, b\), c\)",
        "=> _summed(aten.addmm(c, part_of(a, 1, 1, b.group), b.part), y, b.group)",
        "output 0",
    ),
    "a mean of the parts' means": (
        SEQUENCE,
        "split",
        r"target, weight, 2, ignored\)\n(.*)\[aten.div.Tensor\(sums\[0\], sums\[1\]\)",
        r"aten.clone(target), weight, 2, ignored)\n\1[aten.div.Tensor(sums[0], shape(x)[0])",
        "output 0",
    ),
    "gathering along the wrong axis": (
        SEQUENCE,
        "split",
        r"rows=ranks, group=group\)\), dim, blocks",
        "rows=ranks, group=group)), dim - 1, blocks",
        "the rule gather_parts made",
    ),
    "exchanging along the wrong axis": (
        SEQUENCE,
        "split",
        r"group=group\)\), from, runs, y",
        "group=group)), from, 2 * runs, y",
        "is divided along sp",
    ),
    "terms that are averaged": (
        SEQUENCE,
        "sequence_parallel",
        r"aten.mul.Scalar\(term, _ranks\)",
        "aten.mul.Scalar(term, 1)",
        "1/2 times what it should be",
    ),
    "one term twice": (
        PARTS,
        "split",
        r"aten.add.Tensor\(x, z\)",
        "aten.add.Tensor(x, x, alpha=1 if z == z else 1)",
        "output 4",
    ),
    "a tangent that is forgotten": (
        CHUNK,
        "chunk",
        r"aten.mul.Tensor\(end, factor\)",
        "aten.mul.Tensor(end, aten.ones_like(factor))",
        "the gradient of",
    ),
    "a tangent for the wrong rows": (
        CHUNK,
        "chunk",
        r"aten.eq.Scalar\(targets, ignored\)",
        "aten.ne.Scalar(targets, ignored)",
        "the rule differentiate_at_once made",
    ),
    "holding half a gradient": (
        HOLD,
        "no_sync",
        r"comm.defer\(gradient",
        "comm.defer(aten.div.Scalar(gradient, world)",
        "1/2 times what it should be",
    ),
    "another parameter's sum": (
        FINISH,
        "no_sync",
        r"add_deferred\(gradient, name\)",
        'add_deferred(gradient, "model.norm.weight" if name != "" else name)',
        "the accumulated gradient of",
    ),
    "a sum that is taken and lost": (
        FINISH,
        "no_sync",
        "redirect sent to total",
        "tag total kept = (sent != [])",
        "its result does not become the gradient",
    ),
    "another parameter's gather": (
        ("llama", "zero2 no_sync", f"world=2 {SHARD_ALL}"),
        "no_sync",
        r"all_gather_once\(p, name,",
        'all_gather_once(p, name + ".copy",',
        "which is not its operand",
    ),
    "a factor that is not transposed": (
        ("block", "zero3 mixed_precision", f"world=2 {SHARD_ALL}"),
        "mixed_precision",
        r"_wide\(aten.t\(x\)\)",
        "_wide(aten.view(x, reversed(shape(x))))",
        "aten.mm",
    ),
    "the first micro-batch each time": (
        PIPELINE,
        "pipeline/sections",
        r"control.micro_batch\(x, dim, i,",
        "control.micro_batch(x, dim, 0 * i,",
        "not proved",
    ),
    "a micro-batch that is left out": (
        PIPELINE,
        "pipeline/sections",
        r'\[\[more\] \+ rest, "sum"\]',
        '[[more] + rest[1:], "sum"]',
        "one term of a sum over the micro-batches",
    ),
    "micro-batches in reverse": (
        ("experts", "pipeline_parallel", "mesh=pp:2 micro_batches=2"),
        "pipeline/sections",
        r'"aten.cat", \[parts, dim\]',
        '"aten.cat", [reversed(parts), dim]',
        "aten.cat",
    ),
    "a stage that keeps its own time": (
        PIPELINE,
        "pipeline/sections",
        r"\[\[0, 2, 3, 1, 2, 4\]\[part\], time, from\]",
        "[[0, 2, 3, 1, 2, 4][part], part if stage == 0 else 0, time, from]",
        "the stages may deadlock",
    ),
    "gradients over their tangent": (
        PIPELINE,
        "pipeline/at_once",
        r'"aten.mul.Tensor", \[x, _loss',
        '"aten.div.Tensor", [x, _loss',
        "the gradient of",
    ),
    "the experts' sum for their mean": (
        EXPERTS,
        "expert_parallel",
        r"1.0 / _ranks",
        "1.0",
        "2 times what it should be",
    ),
    "an outer product of other rows": (
        EXPERTS,
        "expert_parallel",
        r"_dispatched\(b, own\), own",
        "_dispatched(aten.roll(b, [1], [0]) : type(b), own), own",
        "aten.roll",
    ),
    "rows sent along another axis": (
        EXPERTS,
        "expert_parallel",
        r'back=back, group="ep"',
        'back=back, group="dp_shard"',
        "different routes",
    ),
    "scattering the experts' sum": (
        ODD_EXPERTS,
        "expert_parallel",
        r'reduce="mean", group="ep"',
        'reduce="sum", group="ep"',
        "the rule scatter_experts",
    ),
}


def edited(folder, name, pattern, replacement):
    """The environment in which the standard sets are copies, with one of them edited."""
    copy = shutil.copytree(RULES, folder / "rules", ignore=shutil.ignore_patterns("samples"))
    text, count = re.subn(pattern, replacement, (RULES / f"{name}.rules").read_text())
    assert count > 0
    (copy / f"{name}.rules").write_text(text)
    return os.environ | {"REGRAFT_RULES": str(copy)}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_in_a_standard_set_is_caught(mistake, command, tmp_path):
    words, *edit, cause = MISTAKES[mistake]
    command(*job(*words))
    done = command(*job(*words), env=edited(tmp_path, *edit), status=1)
    assert "error: not proved at " in done.stderr
    assert cause in done.stderr


LINEAR = """regraft 1
{declaration}
graph step {{
  %w = param "up_proj.weight" : f32[4, 4]
  %x = input : f32[s0, 4]
  %t = aten.t(%w) : f32[4, 4]
  %h = aten.mm(%x, %t) : f32[s0, 4]
  %y = {call} : f32[s0, 4]
  return %y
backward:
  %dy = input : f32[s0, 4]
  %dyt = aten.t(%dy) : f32[4, s0]
  %dw = aten.mm(%dyt, %x) : f32[4, 4]
  grad %w = %dw
}}
"""


@pytest.fixture
def prove(command, tmp_path):
    """With a user's rules, on a linear layer that ends in this call."""

    def run(rules, *words, call="aten.tanh(%h)", declaration="", status=0):
        (tmp_path / "own.rules").write_text(rules)
        graph = LINEAR.format(call=call, declaration=declaration)
        done = command("prove", "-", "-rown.rules", *words, input=graph, status=status)
        return done.stdout + done.stderr

    return run


AVERAGE = """
rule average once: grad(p @ param(_), g)
  => insert mean = {} before grad(p)
     redirect grad(p) to mean
"""


@pytest.mark.parametrize(
    ("mean", "status"),
    [
        ("aten.mul.Scalar(comm.wait(comm.all_reduce(g)), 1.0 / world)", 0),
        ("aten.t(comm.wait(comm.all_reduce(aten.div.Scalar(aten.t(g), world))))", 0),
        (
            'comm.wait(comm.all_gather(comm.wait(comm.reduce_scatter(g, world=3, reduce="mean")),'
            " world=3, rows=4))",
            0,
        ),
        ("aten.mul.Scalar(comm.wait(comm.all_reduce(g)), 0.333)", 1),
        ('comm.wait(comm.all_reduce(aten.t(g), reduce="mean"))', 1),
        ('comm.wait(comm.all_reduce(g, group="replicate"))', 1),
    ],
)
def test_a_users_own_mean(mean, status, prove):
    told = prove(AVERAGE.format(mean), "-Dworld=3", status=status)
    assert ("so the gradient of up_proj.weight may differ" in told) == bool(status)


def test_with_no_placement_each_rank_keeps_its_own_gradient(prove):
    assert "no set places the parameters" in prove("use simplify", "-Dworld=2")
    assert "no set places" not in prove("use ddp", "-Dworld=2")


def test_an_opaque_operator_is_never_proved(prove):
    unknown = {"call": "my.kernel(%h)", "declaration": "op my.kernel(Tensor x) -> Tensor"}
    told = prove("use ddp", "-Dworld=2", **unknown, status=1)
    assert "not proved at %y: nothing is known of my.kernel" in told
    prove("use ddp describe my.kernel is pure", "-Dworld=2", **unknown)


KERNEL = "op my.kernel(Tensor x) -> Tensor is pure gives type(x) {}\n"
ON_PARTS = """
use tensor_parallel
stage step, parallelism
rule divide_kernel: y @ my.kernel(comm.join(x, dim, blocks)) => joined(my.kernel(x), dim, blocks, y)
"""


def test_a_pure_operator_takes_parts_only_if_its_axes_say_so(prove):
    unknown = {"call": "my.kernel(%h)"}
    told = prove(KERNEL.format("") + ON_PARTS, "-Dworld=2", **unknown, status=1)
    assert "is divided along shard, and no dialect gives the axes of my.kernel" in told
    assert "the rule divide_kernel made that node" in told
    prove(KERNEL.format("axes [[[0, 1]], [[0, 1]]]") + ON_PARTS, "-Dworld=2", **unknown)
    prove(
        KERNEL.format("axes [[[0, none]], [[0, none]]]") + ON_PARTS,
        "-Dworld=2",
        **unknown,
        status=1,
    )


@pytest.mark.parametrize(
    ("fact", "told"),
    [
        ("means aten.tanh(x)", "proved: 1 rank computes the 1 output and 1 gradient of step"),
        ("", "not proved at %y: the original is not known to compute this value"),
        ("means aten.sigmoid(x)", "not proved at %y"),
        ("means my.kernel(x)", "the meaning of my.kernel leads back to itself"),
        ('means ["squash", x]', "own.rules:1:"),
        ('means ["permute", x, [0, 0]]', "whose item 2 should be an order of all dimensions"),
        ("means [x, x]", "this gives 2 meanings for the 1 result of my.kernel"),
    ],
)
def test_a_kernel_is_what_its_dialect_says(fact, told, prove):
    rules = KERNEL.format(fact) + "rule own_tanh: aten.tanh(x) => my.kernel(x)"
    assert told in prove(rules, status=int(not told.startswith("proved")))


def test_a_symbolic_size_is_taken_to_divide(prove):
    rules = """
    use split
    stage step, cleanup
    rule split_rows once: aten.tanh(h) => aten.tanh(joined(part_of(h, 0, 1), 0, 1, h))
    """
    assert "where s0 is a multiple of 4" in prove(rules, "-Dworld=4")


DRAWS = """regraft 1
graph step {
  %w = param "w" : f32[8, 8]
  %x = input : f32[8, 8]
  %h = aten.mm(%x, %w) : f32[8, 8] {module="layers.0"}
  %y, %mask = aten.native_dropout(%h, 0.5, true) : f32[8, 8], bool[8, 8] {module="layers.0"}
  %z, %other = aten.native_dropout(%y, 0.5, true) : f32[8, 8], bool[8, 8] {module="layers.0"}
  return %z
backward:
  %dz = input : f32[8, 8]
  %dy = aten.native_dropout_backward(%dz, %other, 2.0) : f32[8, 8]
  %dh = aten.native_dropout_backward(%dy, %mask, 2.0) : f32[8, 8]
  %dw = aten.mm(%x, %dh) : f32[8, 8]
  grad %w = %dw
}
"""


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ("", "", "proved: "),
        ("random.state(generator) before n", "random.state(generator) after n", "gradient of w"),
        (
            "random.resume(present,",
            "random.resume(state if present == present else state,",
            "'random'",
        ),
    ],
)
def test_a_draw_is_repeated_from_its_state(old, new, told, command, tmp_path):
    (tmp_path / "own.rules").write_text((RULES / "recompute.rules").read_text().replace(old, new))
    words = ("-", "-rown.rules", "-Dmemory_budget=min")
    assert "random.replay" in command("rewrite", *words, input=DRAWS).stdout
    done = command("prove", *words, input=DRAWS, status=int(old != new))
    assert told in done.stdout + done.stderr


WRITES = """regraft 1
graph step {
  %steps = input : f32[4]
  %start = aten.slice.Tensor(%steps, 0, 0, 2) : f32[2]
  %before = aten.sin(%steps) : f32[4]
  %more = aten.add_.Scalar(%start, 1) : f32[2]
  %after = aten.sin(%steps) : f32[4]
  return %before, %after
}
"""


@pytest.mark.parametrize(
    ("rule", "told"),
    [
        ("aten.add_.Scalar(x, 1) => aten.add_.Scalar(x, 0.5, 2)", "proved: "),
        ("aten.add_.Scalar(x, 1) => aten.add_.Scalar(x, 2)", "not proved at %more"),
        ("aten.slice.Tensor(x, 0, 0, 2) => aten.slice.Tensor(x, 0, 2, 4)", "output 1"),
    ],
)
def test_a_write_reaches_all_views(rule, told, command, tmp_path):
    (tmp_path / "own.rules").write_text(f"rule own once required: {rule}")
    done = command("prove", "-", "-rown.rules", input=WRITES, status=int(told != "proved: "))
    assert told in done.stdout + done.stderr


def test_attention_is_causal_only_under_a_mask_that_is(command, tmp_path):
    sample = (RULES / "samples/attention.graph").read_text()
    step = "regraft 1\n" + sample[sample.index("graph step") :]
    assert "is_causal=true" in command("rewrite", "-", "-rattention", input=step).stdout
    command("prove", "-", "-rattention", input=step)

    text = (RULES / "attention.rules").read_text()
    (tmp_path / "own.rules").write_text(text.replace('_allows(mask) == "some past" and', ""))
    untagged = step.replace('{allows="some past"}', "")
    assert "skip_future" in command("prove", "-", "-rown.rules", input=untagged, status=1).stderr


def test_a_tangent_is_zero_only_if_the_host_has_promised(command, tmp_path):
    graph = TIED.read_text().replace("return %loss", "return %loss, %logits")
    graph = graph.replace("  %dlogs =", "  %more = input : f32[12, 7]\n  %dlogs =")
    graph = graph.replace("%dlogits = ", "%of_loss = ").replace(
        "  %dlogits_t =",
        "  %dlogits = aten.add.Tensor(%more, %of_loss) : f32[12, 7]\n  %dlogits_t =",
    )
    words = ("prove", "-", "-rpipeline_parallel", "-Dmesh=pp:2", "-Dmicro_batches=3")
    assert "where" not in command(*words, input=graph).stdout
    assert "where %more is zero" in command(*words, "-Dloss_alone=true", input=graph).stdout

    env = edited(tmp_path, "pipeline/at_once", "where loss_alone or", "where true or")
    assert "so the gradient of" in command(*words, input=graph, env=env, status=1).stderr


def test_the_manual_shows_a_real_proof(command):
    page = (ROOT / "docs/proving.md").read_text()
    line, shown = re.search(r"```console\n\$ regraft (.*?)\n(.*?)```", page, re.DOTALL).groups()
    assert command(*line.split(), cwd=ROOT).stdout == shown


def test_the_graph_must_be_that_of_one_process(command):
    words = job("block", "zero3", "world=2")
    sharded = command("rewrite", *words[1:]).stdout
    assert "is divided already" in command("prove", "-", input=sharded, status=1).stderr
    words = job(TIED, "pipeline_parallel", "mesh=pp:2 stage=1")
    assert "every value of the option stage" in command(*words, status=1).stderr
