"""Times `regraft prove` on the graph of Llama-3-70B, beside the rewriting that is a part of it."""

import json
import statistics
import time

from large_model import CONFIG, regraft

JOBS = (
    ("zero3", "dp_shard:8"),
    ("zero3", "dp_shard:1024"),
    ("zero3 schedule", "dp_shard:512"),
    ("tensor_parallel zero3", "dp_shard:64,tp:8"),
    ("tensor_parallel zero3 schedule", "dp_shard:64,tp:8"),
    ("tensor_parallel sequence_parallel zero3 schedule", "dp_shard:32,sp:2,tp:8"),
)


def seconds(*words):
    def once():
        start = time.perf_counter()
        regraft(*words)
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(5))


def report(folder, layers):
    config, graph = folder / "config.json", folder / "llama.graph"
    config.write_text(json.dumps(CONFIG | {"num_hidden_layers": layers}))
    regraft("capture", config, "--dtype", "bf16", "--length", 4096, "-o", graph)
    print(f"\nSeconds of the whole command, for {layers} layers of Llama-3-70B:\n")
    print(f"{'sets':50}{'mesh':24}{'rewrite':>8}{'prove':>8}")
    for sets, mesh in JOBS:
        job = (graph, *(f"-r{name}" for name in sets.split()), f"-Dmesh={mesh}")
        times = [seconds(command, *job) for command in ("rewrite", "prove")]
        print(f"{sets:50}{mesh:24}" + "".join(f"{time:8.2f}" for time in times), flush=True)
