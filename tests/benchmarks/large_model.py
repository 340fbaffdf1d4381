"""Times zero3 and schedule on the graph of Llama-3-70B, and on shallower models of its width."""

import json
import statistics
import subprocess

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "use_cache": False,
}
BUDGETS = ("min", "auto", "halfway")


def regraft(*words):
    return subprocess.check_output(["regraft", *map(str, words)], text=True)


def report(folder, depths):
    config, graph, stats = (folder / name for name in ("config.json", "llama.graph", "stats.json"))

    def job(budget):
        return (
            graph,
            "-r",
            "zero3",
            "-r",
            "schedule",
            "-D",
            "world=1024",
            "-D",
            f"memory_budget={budget}",
        )

    def seconds(budget):
        regraft("rewrite", *job(budget), "--stats", stats)
        return json.loads(stats.read_text())["rewrite_seconds"]

    print("\nMilliseconds for zero3 and schedule to rewrite Llama-3-70B for 1,024 ranks:\n")
    print(f"{'layers':>6}{'nodes':>8}" + "".join(f"{budget:>10}" for budget in BUDGETS))
    for layers in depths:
        config.write_text(json.dumps(CONFIG | {"num_hidden_layers": layers}))
        regraft("capture", config, "--dtype", "bf16", "--length", 4096, "-o", graph)
        peaks = [
            json.loads(regraft("plan", *job(b), "--json", "-"))["peak_bytes"] for b in BUDGETS[:2]
        ]
        budgets = [*BUDGETS[:2], sum(peaks) // 2]
        times = [statistics.median(seconds(budget) for _ in range(5)) for budget in budgets]
        nodes = graph.read_text().count("\n  ")
        print(
            f"{layers:6}{nodes:8,}" + "".join(f"{1e3 * time:10.0f}" for time in times), flush=True
        )
