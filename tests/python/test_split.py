"""The equalities of `split`, on random graphs over tensors that are split along any dimension."""

import random

import torch

from regraft._compat.signatures import find_operator

SHAPES = [(4, 4), (4, 4, 4), (4, 1, 4), (4,), (16, 4), (4, 16)]


def calls(pick, x):
    """Each is an operator with its arguments after x."""
    dim, other = pick(range(x.dim())), pick(range(x.dim()))
    any_shape = list(pick([*SHAPES, (2, 8), (8, 2, 4), (16,), (2, 2, 16)]))
    return [
        *((f"aten.{op}", [...]) for op in ("mul.Tensor", "add.Tensor", "mm", "bmm") * 3),
        ("aten.addmm", [..., ...]),
        ("aten.tanh", []),
        ("aten.transpose.int", [dim, other]),
        ("aten.unsqueeze", [dim]),
        ("aten.reshape", [any_shape]),
        ("aten.expand", [[4, 4, 4]]),
        ("aten.sum.dim_IntList", [[dim], pick([True, False])]),
        ("aten.mean.dim", [[dim], True]),
        ("aten._softmax", [dim, False]),
        ("aten.slice.Tensor", [dim, 0, pick([2, 2**63 - 1])]),
        ("aten.select.int", [dim, 0]),
    ]


def random_graph(seed):
    pick, lines, values = random.Random(seed).choice, [], {}

    def add(text, tensor):
        values[name := f"%v{len(lines)}"] = tensor
        strides = "" if tensor.is_contiguous() else f" strides{list(tensor.stride())}"
        lines.append(f"{name} = {text} : f32{list(tensor.shape)}{strides}")
        return name

    for number, shape in enumerate(SHAPES * 3):
        whole = add(f'param "p{number}"', torch.ones(shape))
        dim, blocks = pick([d for d, size in enumerate(shape) if size > 1]), pick([1, 1, 2])
        part = add(
            f"comm.part({whole}, {dim}, {blocks}, 2)", values[whole].chunk(2, dim)[0].clone()
        )
        del values[part]
        add(f"comm.join({part}, {dim}, {blocks})", values[whole])
    outputs = []
    while len(outputs) < 150:
        x = pick([name for name, tensor in values.items() if 0 < tensor.dim() < 5])
        op, others = pick(calls(pick, values[x]))
        given = [x, *(pick(list(values)) if other is ... else other for other in others)]
        try:
            result = find_operator(op)(*(values[a] if isinstance(a, str) else a for a in given))
        except (RuntimeError, IndexError):
            continue
        made = add(f"{op}({', '.join(map(str, given)).lower()})", result)
        outputs.append(add(f"aten.tanh({made})", result.tanh()))
    return "\n".join(
        ["regraft 1", "graph step(strides=exact) {", *lines, f"return {', '.join(outputs)}", "}"]
    )


def test_splitting_keeps_the_numbers(command, tmp_path):
    seeds = range(8)
    for seed in seeds:
        (tmp_path / f"{seed}.graph").write_text(random_graph(seed))
    files = [f"{seed}.graph" for seed in seeds]
    rules = ["--rule=push_join", "--rule=push_through_view", "--rule=exchange"]
    assert "3 ok" in command("verify", "split", *files, "--ranks=2", *rules).stdout
