"""The verdicts of `regraft prove` against the numbers that four ranks give.

Each trial rewrites a graph with standard sets, and then lets one more rule slip at a random node.
"""

import functools
import random
import subprocess
from collections import Counter
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

from conftest import ROOT, slow
from ranks import on_ranks
from regraft._compat.literals import from_word
from regraft._compat.signatures import find_operator
from regraft._config.rules import load_rules
from regraft._distributed.mesh_info import MeshInfo
from regraft._engine import spell
from regraft._ir.terms import TensorType, Value
from regraft._runtime import CommContext, Program
from regraft._support.errors import Error

PARAMETERS = {
    "embed.weight": (4, 4),
    "a.q_proj.weight": (4, 4),
    "a.q_proj.bias": (4,),
    "a.o_proj.weight": (4, 4),
    "odd.weight": (5, 4),
}
SHAPES = [[4, 4], [16], [2, 8], [8, 2], [2, 2, 4], [4, 4, 4], [16, 4], [4, 16]]

# The model, which is random if it has no name, its sets, and its mesh.
JOBS = [
    (None, "tensor_parallel zero3 schedule", "dp_shard:2,tp:2"),
    (None, "sequence_parallel zero3", "sp:2,dp_shard:2"),
    (None, "tensor_parallel sequence_parallel", "sp:2,tp:2"),
    (None, "zero3 schedule", "dp_replicate:2,dp_shard:2"),
    ("rules/samples/models/llama", "tensor_parallel sequence_parallel zero3", "sp:2,tp:2"),
    ("rules/samples/models/wide", "chunk zero3 recompute", "dp_shard:2,ep:2"),
    ("tests/golden/inputs/tied_layers", "pipeline_parallel zero3", "pp:2,dp_shard:2"),
    ("rules/samples/models/experts", "expert_parallel zero3", "dp_shard:2,ep:2"),
    ("rules/samples/models/experts", "pipeline_parallel expert_parallel", "pp:2,ep:2"),
]
OPTIONS = {
    "zero3": {"min_shard_bytes": 0},
    "chunk": {"memory_budget": "min", "chunk_rows": 5},
    "pipeline_parallel": {"micro_batches": 2},
}


def calls(pick, x):
    """Each is an operator with its arguments after x."""
    dim, other = pick(range(x.dim())), pick(range(x.dim()))
    return [
        *(
            (f"aten.{op}", [...])
            for op in ("mul.Tensor", "add.Tensor", "sub.Tensor", "mm", "mm") * 3
        ),
        ("aten.bmm", [...]),
        ("aten.addmm", [..., ...]),
        ("aten.tanh", []),
        ("aten.tanh_backward", [...]),
        ("aten.mul.Scalar", [pick([2, 0.5, -1])]),
        ("aten.transpose.int", [dim, other]),
        *[("aten.reshape", [pick(SHAPES)])] * 4,
        ("aten.expand", [[4, 4, 4]]),
        ("aten.sum.dim_IntList", [[dim], pick([True, False])]),
        ("aten._softmax", [dim, False]),
        ("aten.select.int", [dim, 0]),
    ]


def random_step(dice):
    """Its gradients are any values of the right shapes, as the sets care for no more."""
    lines, values = [], {}

    def add(text, tensor):
        values[name := f"%v{len(lines)}"] = tensor
        strides = "" if tensor.is_contiguous() else f" strides{list(tensor.stride())}"
        lines.append(f"{name} = {text} : f32{list(tensor.shape)}{strides}")
        return name

    def grow(count):
        """Gives the values that nothing uses."""
        made = []
        while count > 0:
            x = dice.choice([name for name, t in values.items() if t.dim() > 0][-5:])
            op, others = dice.choice(calls(dice.choice, values[x]))
            given = [x, *(dice.choice(list(values)) if a is ... else a for a in others)]
            try:
                result = find_operator(op)(*(values[a] if isinstance(a, str) else a for a in given))
            except (RuntimeError, IndexError):
                continue
            made = [name for name in made if name not in given]
            made.append(add(f"{op}({', '.join(map(str, given)).lower()})", result))
            count -= 1
        return made

    parameters = [add(f'param "{name}"', torch.ones(size)) for name, size in PARAMETERS.items()]
    lines.append("%ids = input : i64[4, 4]")
    tokens = add(f"aten.embedding({parameters[0]}, %ids)", torch.ones(4, 4, 4))
    rows = add(f"aten.reshape({tokens}, [16, 4])", torch.ones(16, 4))
    add(f"aten.mm({rows}, {dice.choice(parameters[1:4:2])})", torch.ones(16, 4))
    outputs = [add(f"aten.tanh({x})", values[x].tanh()) for x in grow(8)]
    lines += [f"return {', '.join(outputs)}", "backward:"]
    add("input", torch.ones(16, 4))
    grow(4)
    for parameter in parameters:
        size, tensors = (
            values[parameter].shape,
            [n for n, t in values.items() if t.numel() % 4 == 0],
        )
        a = dice.choice([n for n in tensors if values[n].numel() >= 16][-6:])
        a = add(f"aten.reshape({a}, [-1, 4])", values[a].reshape(-1, 4))
        b = add(f"aten.t({a})", values[a].t())
        gradient = add(f"aten.mm({b}, {a})", torch.ones(4, 4))
        if size == (4,):
            gradient = add(f"aten.sum.dim_IntList({a}, [0])", torch.ones(4))
        elif size == (5, 4):
            gradient = add(f"aten.mm({parameter}, {gradient})", torch.ones(5, 4))
        lines.append(f"grad {parameter} = {gradient}")
    return "\n".join(["regraft 1", "graph step(strides=exact) {", *lines, "}"])


def slips(nodes, index, axes):
    """Rules' texts for other arguments of a node, and for other values in its place."""
    node = nodes[index]
    # A stage or an expert that fails alone would leave the others waiting.
    careful = "pp" in axes or any(n.op == "comm.arrivals" for n in nodes)

    def named(value):
        return f'first([v for v before n if name(v) == "%{value.name}"])'

    def like(value):
        earlier = (n.results[0] for n in nodes[:index] if len(n.results) == 1)
        if careful and value.type.dtype != "f32":
            return []
        return [named(v) for v in earlier if v.type == value.type and v != value][-3:]

    def others(at, argument):
        match argument:
            case "sum" | "mean":
                return ['"sum"', '"mean"']
            case str():
                return [f'"{group}"' for group in (*axes, "all")]
            case bool():
                return []
            case float():
                return [spell(2 * argument)]
            case int() if (node.op, at) == ("control.micro_batch", 2):
                return ["(n.index + 1) % n.count"]
            case int() if not careful and argument < 2**62:
                return [spell(argument + step) for step in (-1, 1)]
            case Value(type=TensorType()):
                return like(argument)
            case [_, _, *_] if not careful or node.op == "aten.cat":
                return ["reversed(arguments(n)[{at}])"]
        return []

    for at, argument in enumerate(node.arguments):
        for other in others(at, argument):
            changed = f"arguments(n)[:{at}] + [{other.format(at=at)}] + arguments(n)[{at + 1}:]"
            yield f"call(op(n), {changed}, results(n))"
    if len(node.results) == 1 and isinstance(node.results[0].type, TensorType):
        yield from (f"aten.clone({other})" for other in like(node.results[0]))


class Trial(NamedTuple):
    graph: str
    mesh: dict[str, int]
    stages: list[str]
    """The rewritten graphs."""
    slip: str
    proved: bool


@functools.cache
def standard_rules(*sets, **options):
    return load_rules(list(sets), options)


def make_trial(seed, folder):
    """Gives nothing if the engine refuses the slip."""
    dice = random.Random(seed)
    model, sets, mesh = JOBS[seed % len(JOBS)]
    path = ROOT / f"{model}.graph"
    graph, sets = path.read_text() if model else random_step(dice), sets.split()
    axes = {name: int(size) for name, size in (axis.split(":") for axis in mesh.split(","))}
    options = {"mesh": mesh} | {k: v for name in sets for k, v in OPTIONS.get(name, {}).items()}

    def rewritten(stage):
        given = options | {"stage": stage}
        rules = load_rules(sets, given) if slip else standard_rules(*sets, **given)
        rules.rewrite(module := rules.read("trial", graph), None, None)
        return module

    slip = ""
    if seed >= len(JOBS):
        stage = dice.randrange(axes.get("pp", 1))
        nodes = rewritten(stage).nodes("step")
        # Ranks that disagree about a message or a route would wait for each other.
        unsafe = ("comm.receive", "comm.wait", "comm.arrivals", "control.loop", "input", "param")
        places = [i for i, n in enumerate(nodes) if n.results and n.op not in unsafe]
        places = [i for i in places if "pp" not in axes or not nodes[i].op.startswith("comm.")]
        places = [i for i in places if "ep" not in nodes[i].arguments or "reduce" in nodes[i].op]
        weights = [8 if nodes[i].op.startswith(("comm.", "control.")) else 1 for i in places]
        (index,) = dice.choices(places, weights)
        if not (found := list(slips(nodes, index, axes))):
            return None
        where = f'name(n) == "%{nodes[index].results[0].name}" and stage == {stage}'
        slip = f"stage step, check rule slip once required: n where {where} => {dice.choice(found)}"
        (folder / "slip.rules").write_text(slip)
        sets.append(str(folder / "slip.rules"))
    try:
        stages = [rewritten(stage).text() for stage in range(axes.get("pp", 1))]
    except Error:
        return None
    words = [*(f"-r{name}" for name in sets), *(f"-D{k}={v}" for k, v in options.items())]
    done = subprocess.run(
        ["regraft", "prove", "-", *words], input=graph, capture_output=True, text=True
    )
    assert done.returncode == 0 or "not proved at" in done.stderr, done.stderr
    return Trial(graph, axes, stages, f"seed {seed}: {slip}\n{done.stderr}", done.returncode == 0)


def draw(node, batch):
    type, name = node.results[0].type, node.results[0].name
    seed = random.Random(f"{name} {batch if node.op == 'input' else ''}").getrandbits(32)
    generator = torch.Generator().manual_seed(seed)
    if type.dtype == "i64":
        return torch.randint(4, type.shape, generator=generator)
    return (torch.randn(type.shape, generator=generator) / 2).to(from_word(type.dtype))


def run(module, sources, comm):
    """The outputs, and the gradients by their values' names."""
    nodes, program = module.nodes("step"), Program(module, "step", True)
    given = [
        [
            sources[n.results[0].name]
            for n in nodes
            if n.op in ("param", "input") and n.in_backward == late
        ]
        for late in (False, True)
    ]
    produced = program.forward(given[0], comm)
    count = len(produced) - len(program.saved())
    gradients = program.backward(produced[count:] + given[1], comm)
    names = [node.arguments[0].name for node in nodes if node.op == "grad"]
    return produced[:count], dict(zip(names, gradients, strict=True))


def share(whole, tags, mesh, place):
    """What the rank at that place holds of a parameter, without padding."""
    if tags.get("stage", place.get("pp")) != place.get("pp"):
        return whole[:0]
    if "split" in tags:
        axis = tags.get("split_group", "tp")
        whole = whole.chunk(mesh[axis], tags["split"])[place[axis]]
    if "rows" in tags:
        index, count = 0, 1
        for axis in (axis for axis in mesh if axis in tags["shard_group"].split(",")):
            index, count = index * mesh[axis] + place[axis], count * mesh[axis]
        rows = -(-len(whole) // count)
        whole = whole[index * rows : (index + 1) * rows]
    return whole.contiguous()


def gives_the_originals_numbers(trial, comm):
    rules, mesh = standard_rules(), trial.mesh
    places = [dict(zip(mesh, divmod(rank, 2), strict=True)) for rank in range(4)]
    batches = [tuple(p[a] for a in mesh if a not in ("sp", "tp", "pp")) for p in places]
    place, batch = places[dist.get_rank()], batches[dist.get_rank()]
    original = rules.read("original", trial.graph)
    rewritten = rules.read("rewritten", trial.stages[place.get("pp", 0)])

    def sources(batch):
        nodes = (node for node in original.nodes("step") if node.op in ("param", "input"))
        return {node.results[0].name: draw(node, batch) for node in nodes}

    alone = {each: run(original, sources(each), CommContext({})) for each in set(batches)}
    (outputs, gradients), own = alone[batch], sources(batch)
    for node in (node for node in rewritten.nodes("step") if node.op == "param"):
        name, rows = node.results[0].name, node.results[0].type.shape[0]
        part = share(own[name], node.tags, mesh, place)
        own[name] = torch.cat([part, part.new_zeros(rows - len(part), *part.shape[1:])])
        if name in gradients:
            mean = torch.stack([each[name] for _, each in alone.values()]).mean(0)
            gradients = gradients | {name: share(mean, node.tags, mesh, place)}
    try:
        found_outputs, found = run(rewritten, own, comm)
    except (Error, RuntimeError, IndexError):
        return False
    pairs = [*zip(found_outputs, outputs, strict=True)]
    pairs += [(found[name][: len(wanted)], wanted) for name, wanted in gradients.items()]
    return all(
        a.shape == b.shape
        and (b.numel() == 0 or (a - b).abs().max() <= 1e-4 * (1e-2 + b.abs().max()))
        for a, b in pairs
    )


def compare_verdicts(trials):
    meshes, outcomes, unsound = {}, Counter(), []
    for trial in trials:
        if (names := tuple(trial.mesh)) not in meshes:
            meshes[names] = MeshInfo(dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=names))
        right = torch.tensor(int(gives_the_originals_numbers(trial, meshes[names].new_comm())))
        dist.all_reduce(right, dist.ReduceOp.MIN)
        if trial.proved and not right:
            unsound.append(trial.slip)
        outcomes[trial.proved, bool(right)] += 1
    assert not unsound, "\n".join(unsound)
    caught, proved, doubted = outcomes[False, False], outcomes[True, True], outcomes[False, True]
    assert caught > len(trials) / 3, outcomes
    assert proved > len(JOBS), outcomes
    assert doubted < proved, outcomes


@pytest.mark.parametrize("count", [72, slow(1200)])
def test_what_is_proved_gives_the_originals_numbers(count, tmp_path):
    trials = [make_trial(seed, tmp_path) for seed in range(count)]
    assert all(trial.proved for trial in trials[: len(JOBS)])
    on_ranks(4, compare_verdicts, [trial for trial in trials if trial])
