"""Measures regraft beside its peers. docs/benchmarks.md has the methods."""

import argparse
import tempfile
from pathlib import Path

import architectures
import experts
import inference
import kernel_times
import language_server
import large_model
import long_jobs
import pipelines
import proving
import rewriting
import saving
import scaling
import searching
import simplifying
import starting
import tools
import training

PARTS = ("rewriting", "scaling", "large_model", "kernels", "training", "saving", "long_jobs")
PARTS += ("starting", "architectures", "trl", "generation")
PARTS += ("pipelines", "experts", "proving", "searching", "inference", "simplifying")
PARTS += ("language_server",)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS, help="by default all")
    parser.add_argument("--quick", action="store_true", help="no Inductor, and smaller graphs")
    choices = list(training.WORKLOADS)
    parser.add_argument("--workload", action="append", choices=choices, help="of training")
    parser.add_argument("--task", action="append", choices=["time", "memory"], help="of training")
    parser.add_argument("--model", action="append", default=[], help="a model_type, of the sweep")
    parser.add_argument("--ranks", type=int, default=2, help="of the sweep")
    arguments = parser.parse_args()
    parts = arguments.parts or PARTS
    with tempfile.TemporaryDirectory() as name:
        if "rewriting" in parts:
            rewriting.report(Path(name), arguments.quick)
        if "scaling" in parts:
            scaling.report(Path(name))
        if "large_model" in parts:
            large_model.report(Path(name), [8] if arguments.quick else [8, 32, 80])
        if "kernels" in parts:
            kernel_times.report()
        for workload in (arguments.workload or choices) * ("training" in parts):
            training.report(Path(name), workload, arguments.task or ["time", "memory"])
        if "pipelines" in parts:
            pipelines.report(Path(name), arguments.task or ["time", "memory"])
        if "experts" in parts:
            experts.report(Path(name))
        for part, module in (("proving", proving), ("searching", searching)):
            if part in parts:
                module.report(Path(name), 8 if arguments.quick else 80)
        if "inference" in parts:
            inference.report(arguments.quick)
        if "simplifying" in parts:
            simplifying.report(Path(name))
        if "language_server" in parts:
            language_server.report()
        if "saving" in parts:
            saving.report(Path(name))
        if "long_jobs" in parts:
            long_jobs.report()
        if "starting" in parts:
            starting.report()
        if "architectures" in parts:
            architectures.report(arguments.model, arguments.ranks)
        for part in ("trl", "generation"):
            if part in parts:
                tools.report(part)


if __name__ == "__main__":
    main()
