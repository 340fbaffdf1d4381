"""The sets that save memory, on long sequences, beside FSDP2 with and without checkpointing."""

from training import memory_of, table, times_of

SYSTEMS = (
    "FSDP2",
    "FSDP2 checkpointed",
    "regraft min recompute",
    "regraft min offload_activations",
    "regraft min recompute offload_activations offload_optimizer offload_parameters",
)


def report(folder):
    print("\n| System | Memory of a rank, MiB | Step, s |\n|---|---|---|")
    first = None
    for system in SYSTEMS:
        own = memory_of(folder, "long", system)
        first = first or own
        if abs(own["loss"] - first["loss"]) > 1e-3:
            raise SystemExit(f"{system} ended at the loss {own['loss']}, not {first['loss']}")
        memory = f"{own['bytes'] / 2**20:,.0f} ({own['bytes'] / first['bytes']:.2f})"
        time = f"{own['seconds']:.1f} ({own['seconds'] / first['seconds']:.2f})"
        print(f"| {system} | {memory} | {time} |", flush=True)
    compare_recomputing(folder)


def compare_recomputing(folder):
    """One step says little about two systems that are close, so these take turns for five."""
    times = times_of(folder, "long", SYSTEMS[1:3])
    table("Step, long", times, "seconds", 1e-3, "ms")
