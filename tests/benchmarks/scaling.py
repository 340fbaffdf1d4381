"""Times the standard sets, and many rules, at two sizes of which one is ten times the other."""

import json
import statistics
import subprocess
import time

WEIGHT, ACTIVATION = "f32[512, 512]", "f32[64, 512]"
SAVING = ("recompute", "offload_activations", "offload_optimizer", "offload_parameters")


def layers(count, weight_of):
    """The step of a chain of `silu(linear(x))`, as PyTorch traces it."""
    weights = dict.fromkeys(map(weight_of, range(count)))
    lines = [f'%{w} = param "{w}" : {WEIGHT}' for w in weights] + [f"%x0 = input : {ACTIVATION}"]
    for i in range(count):
        tag = f'{{module="layers.{i}"}}'
        lines += [
            f"%t{i} = aten.t(%{weight_of(i)}) : {WEIGHT} {tag}",
            f"%h{i} = aten.mm(%x{i}, %t{i}) : {ACTIVATION} {tag}",
            f"%x{i + 1} = aten.silu(%h{i}) : {ACTIVATION} {tag}",
        ]
    lines += [f"return %x{count}", "backward:", f"%dx{count} = input : {ACTIVATION}"]
    for i in reversed(range(count)):
        tag, weight, gradient = f'{{module="layers.{i}"}}', weight_of(i), f"%dw{i}"
        lines += [
            f"%dh{i} = aten.silu_backward(%dx{i + 1}, %h{i}) : {ACTIVATION} {tag}",
            f"%dht{i} = aten.t(%dh{i}) : f32[512, 64] {tag}",
            f"%dw{i} = aten.mm(%dht{i}, %x{i}) : {WEIGHT} {tag}",
            f"%tt{i} = aten.t(%t{i}) : {WEIGHT} {tag}",
            f"%dx{i} = aten.mm(%dh{i}, %tt{i}) : {ACTIVATION} {tag}",
        ]
        if weights[weight]:
            lines.append(f"%sum{i} = aten.add.Tensor({weights[weight]}, {gradient}) : {WEIGHT}")
        weights[weight] = f"%sum{i}" if weights[weight] else gradient
    lines += [f"grad %{weight} = {total}" for weight, total in weights.items()]
    return "\n".join(["regraft 1", "graph step {", *lines, "grad %x0 = %dx0", "}\n"])


def shared_weight(budget):
    options = [f"-Dmemory_budget={budget}", "-Dworld=8", "-rzero3", "-rschedule"]
    return lambda folder, count: (layers(count, lambda _: "w"), options)


def saving(folder, count):
    sets = [f"-r{name}" for name in ("zero3", "schedule", *SAVING)]
    return layers(count, "w{}".format), ["-Dmemory_budget=min", "-Dworld=8", *sets]


def one_root(folder, count):
    rules = (f"rule r{i}: aten.mul.Tensor(x, {i + 2}) => aten.neg(x)\n" for i in range(count))
    (folder / "many.rules").write_text("".join(rules))
    calls = [f"%x{i + 1} = aten.mul.Tensor(%x{i}, {i}) : f32[4]" for i in range(200)]
    graph = ["regraft 1", "graph main {", "%x0 = input : f32[4]", *calls, "return %x200", "}\n"]
    return "\n".join(graph), ["-r", folder / "many.rules"]


JOBS = {
    "modules with one weight, auto": (shared_weight("auto"), 100, False),
    "modules with one weight, min": (shared_weight("min"), 100, False),
    "layers under all saving sets": (saving, 150, False),
    "rules with one root": (one_root, 200, True),
}
"""Each with its smaller size, and whether loading the rules counts too."""


def seconds(folder, job, count, with_loading):
    text, options = job(folder, count)
    (folder / "in.graph").write_text(text)
    command = ["regraft", "rewrite", folder / "in.graph", *options, "--stats", folder / "stats"]
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    in_all = time.perf_counter() - start
    return in_all if with_loading else json.loads((folder / "stats").read_text())["rewrite_seconds"]


def report(folder, repeats=9):
    print(f"\n{'Milliseconds to rewrite':32}{'n':>6}{'at n':>9}{'at 10n':>9}{'ratio':>7}")
    for name, (job, count, with_loading) in JOBS.items():
        sizes = (count, 10 * count)
        runs = [[seconds(folder, job, n, with_loading) for n in sizes] for _ in range(repeats)]
        small, large = (1e3 * statistics.median(times) for times in zip(*runs, strict=True))
        print(f"{name:32}{count:6}{small:9.1f}{large:9.1f}{large / small:7.1f}", flush=True)
