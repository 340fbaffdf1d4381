"""Measures rewriting beside Inductor's matcher and MLIR's PDL, and how it grows with the graph."""

import statistics

import engines
import workload

PHASES = ("parse", "rewrite", "print")


def write(path, text):
    path.write_text(text)
    return path


def compare(folder, count, repeats, with_inductor):
    nodes = workload.blocks(count)
    graph = write(folder / "in.graph", engines.regraft_graph(nodes))
    driver = engines.build_mlir_driver(folder)
    mlir_graph = write(folder / "in.mlir", engines.mlir_graph(nodes))
    if driver is None:
        print("MLIR 19 is not installed, so it is left out.")
    print(f"Microseconds a node at {count:,} nodes, and the peer's time over regraft's:\n")
    print(f"{'rules':>5}  {'engine':9}" + "".join(f"{phase:>18}" for phase in PHASES))
    for rule_count in (3, 203):
        rules = workload.rules(rule_count)
        ours = write(folder / "in.rules", engines.regraft_rules(rules))
        theirs = write(folder / "rules.mlir", engines.mlir_rules(rules))
        runs = {"regraft": [], "MLIR PDL": [], "Inductor": []}
        for turn in range(repeats):  # in turns, so that the machine's noise hits all alike
            runs["regraft"].append(engines.run_regraft(folder, graph, ours))
            if driver:
                runs["MLIR PDL"].append(engines.run_mlir(driver, mlir_graph, theirs))
            if with_inductor and (rule_count == 3 or turn == repeats // 2):  # the other is slow
                runs["Inductor"].append(engines.run_inductor(nodes, rules))
        for engine, results in runs.items():
            if any(result["fired"] != workload.firings(nodes) for result in results):
                raise SystemExit(f"{engine} did not do the same work: {results[0]}")
            cells = [cell(results, runs["regraft"], phase, count) for phase in PHASES]
            if results:
                print(f"{rule_count:5}  {engine:9}" + "".join(f"{text:>18}" for text in cells))


def cell(results, ours, phase, count):
    key = f"{phase}_seconds"
    if not results or key not in results[0]:
        return ""
    own, base = (statistics.median(run[key] for run in runs) for runs in (results, ours))
    return f"{1e6 * own / count:.3f}" + ("" if results is ours else f" ({own / base:.1f}x)")


def chain(*ops):
    return lambda count: [(ops[i % len(ops)], [i - 1 if i else "x"]) for i in range(count)]


def fan(count):
    """Every fourth node uses one input, and each firing gives that input another user."""

    def quad(i):
        return [("neg", ["x"]), ("neg", [i]), ("t", [i + 1]), ("mm", [i - 1 if i else "a", i + 2])]

    return [node for i in range(0, count, 4) for node in quad(i)]


def written_fan(count):
    """The same, in a graph that has writes, so that each firing must look for them."""
    nodes = fan(count)
    return [*nodes, ("relu_", [len(nodes) - 1])]


SHAPES = {
    "blocks": (workload.blocks, None),
    "one chain that cancels": (lambda count: [*chain("neg")(count), ("relu", [count - 1])], None),
    "one chain of views, simplify": (chain("t", "alias", "t", "t"), "simplify"),
    "one chain of writes": (chain("relu_", "neg", "neg", "relu", "relu_", "t"), None),
    "a value with n/4 users": (fan, None),
    "the same, with a write": (written_fan, None),
    "the same, simplify": (fan, "simplify"),
}


def growth(folder, counts):
    rules = write(folder / "in.rules", engines.regraft_rules(workload.rules(3)))
    empty = engines.run_regraft(
        folder, write(folder / "in.graph", engines.regraft_graph(fan(4))), rules
    )
    print(
        "\nMicroseconds a node to parse + rewrite + print, and peak bytes a node of the process:\n"
    )
    print(f"{'':30}" + "".join(f"{count:>28,}" for count in counts))
    for name, (make, own_rules) in SHAPES.items():
        row = f"{name:30}"
        for count in counts:
            graph = write(folder / "in.graph", engines.regraft_graph(make(count)))
            run = engines.run_regraft(folder, graph, own_rules or rules)
            times = " + ".join(f"{1e6 * run[f'{phase}_seconds'] / count:.2f}" for phase in PHASES)
            row += f"{times}, {(run['peak'] - empty['peak']) // count:3} B".rjust(28)
        print(row, flush=True)


def report(folder, quick):
    compare(folder, 100_000, 3 if quick else 9, not quick)
    growth(folder, [10_000, 100_000] if quick else [100_000, 400_000, 1_000_000])
