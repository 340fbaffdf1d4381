"""Runs one workload on regraft, on Inductor's matcher and on MLIR's PDL. Each gives seconds."""

import gc
import json
import shutil
import subprocess
import time
from pathlib import Path

import workload


def aten(op):
    return f"aten.{op}.Tensor" if op in ("add", "mul") else f"aten.{op}"


def value(operand):
    return f"%{operand}" if isinstance(operand, str) else f"%v{operand}"


def regraft_graph(nodes):
    lines = [f"  %{name} = input : f32[8, 8]" for name in workload.INPUTS]
    for i, (op, operands) in enumerate(nodes):
        lines.append(f"  %v{i} = {aten(op)}({', '.join(map(value, operands))}) : f32[8, 8]")
    return "\n".join(["regraft 1", "graph g {", *lines, f"  return %v{len(nodes) - 1}", "}\n"])


def regraft_rules(rules):
    def spell(term):
        return (
            term if isinstance(term, str) else f"{aten(term[0])}({', '.join(map(spell, term[1:]))})"
        )

    return "".join(
        f"rule r{i}: {spell(old)} => {spell(new)}\n" for i, (old, new) in enumerate(rules)
    )


def run_regraft(folder, graph, rules):
    """The command's own figures, and its peak memory in bytes."""
    command = [
        "regraft",
        "rewrite",
        graph,
        "-r",
        rules,
        "-o",
        "/dev/null",
        "--stats",
        folder / "stats",
    ]
    with subprocess.Popen(command) as process:
        peak = 0
        while process.poll() is None:
            peak = max(peak, _peak_memory(process.pid))
            time.sleep(0.005)
    if process.returncode:
        raise SystemExit("regraft failed")
    stats = json.loads((folder / "stats").read_text())
    return stats | {"fired": sum(stats["fired"].values()), "peak": peak}


def _peak_memory(pid):
    fields = Path(f"/proc/{pid}/status").read_text().split()
    return int(fields[fields.index("VmHWM:") + 1]) * 1024 if "VmHWM:" in fields else 0


def run_inductor(nodes, rules):
    import torch
    from torch._inductor import pattern_matcher as matcher

    def target(op):
        return (
            getattr(torch.ops.aten, op).Tensor
            if op in ("add", "mul")
            else getattr(torch.ops.aten, op).default
        )

    def pattern(term):
        if isinstance(term, str):
            return matcher.KeywordArg(term)
        return matcher.CallFunction(target(term[0]), *map(pattern, term[1:]))

    def handler(new):
        def replace(match, **bound):
            root = match.output_node()
            with graph.inserting_before(root):
                made = (
                    bound[new]
                    if isinstance(new, str)
                    else graph.call_function(target(new[0]), tuple(bound[v] for v in new[1:]))
                )
            root.replace_all_uses_with(made)
            match.erase_nodes()

        return replace

    patterns = matcher.PatternMatcherPass()
    for old, new in rules:
        matcher.register_graph_pattern(pattern(old), pass_dict=patterns)(handler(new))
    graph = torch.fx.Graph()
    values = {name: graph.placeholder(name) for name in workload.INPUTS}
    for i, (op, operands) in enumerate(nodes):
        values[i] = graph.call_function(target(op), tuple(values[operand] for operand in operands))
    graph.output(values[len(nodes) - 1])
    module = torch.fx.GraphModule(torch.nn.Module(), graph)
    gc.collect()
    start = time.perf_counter()
    fired = patterns.apply(module)
    return {"rewrite_seconds": time.perf_counter() - start, "fired": fired}


def build_mlir_driver(folder):
    """The driver's path, or None where MLIR 19 is not installed."""
    config = shutil.which("llvm-config-19")
    prefix = config and Path(subprocess.check_output([config, "--prefix"], text=True).strip())
    if not prefix or not (prefix / "include/mlir").is_dir():
        return None
    source, libraries = Path(__file__).with_name("mlir_driver.cpp"), prefix / "lib"
    flags = ["-std=c++17", "-O2", "-DNDEBUG", "-w", f"-I{prefix}/include"]
    subprocess.run(
        ["ccache", "/usr/bin/c++", *flags, "-c", source, "-o", folder / "driver.o"], check=True
    )
    linked = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lMLIR", "-lLLVM"]
    subprocess.run(
        ["/usr/bin/c++", "-B/usr/bin", folder / "driver.o", *linked, "-o", folder / "driver"],
        check=True,
    )
    return folder / "driver"


def mlir_graph(nodes):
    tensor = "tensor<8x8xf32>"
    lines = [f'%{name} = "t.input"() : () -> {tensor}' for name in workload.INPUTS]
    for i, (op, operands) in enumerate(nodes):
        types = ", ".join([tensor] * len(operands))
        lines.append(f'%v{i} = "t.{op}"({", ".join(map(value, operands))}) : ({types}) -> {tensor}')
    return "\n".join([*lines, f'"t.return"(%v{len(nodes) - 1}) : ({tensor}) -> ()\n'])


def mlir_rules(rules):
    return "".join(_pdl_pattern(old, new) for old, new in rules)


def _pdl_pattern(old, new):
    """Unregistered operators are never dead to MLIR, so the pattern erases what it matched."""
    lines, matched = ["%t = pdl.type"], []

    def operation(op, operands):
        kinds = ", ".join(["!pdl.value"] * len(operands))
        return f'pdl.operation "t.{op}"({", ".join(operands)} : {kinds}) -> (%t : !pdl.type)'

    def match(term):
        if isinstance(term, str):
            if f"%{term} = pdl.operand" not in lines:
                lines.append(f"%{term} = pdl.operand")
            return f"%{term}"
        text = operation(term[0], [match(part) for part in term[1:]])
        matched.append(name := f"%op{len(matched)}")
        lines.append(f"{name} = {text}")
        if term is not old:
            lines.append(f"{name}_result = pdl.result 0 of {name}")
        return f"{name}_result"

    match(old)
    *inner, root = matched
    if isinstance(new, str):
        edits = [f"pdl.replace {root} with (%{new} : !pdl.value)"]
    else:
        edits = [
            f"%new = {operation(new[0], [f'%{v}' for v in new[1:]])}",
            f"pdl.replace {root} with %new",
        ]
    edits += [f"pdl.erase {name}" for name in reversed(inner)]
    return "\n".join(
        ["pdl.pattern : benefit(1) {", *lines, f"pdl.rewrite {root} {{", *edits, "}", "}\n"]
    )


def run_mlir(driver, graph, rules):
    return json.loads(subprocess.check_output([driver, graph, rules]))
