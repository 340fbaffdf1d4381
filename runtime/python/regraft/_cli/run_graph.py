"""Runs one graph of a file, forward and backward, on inputs that are given or drawn."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from regraft._cli.run_inputs import Inputs, Place, key_of
from regraft._compat.literals import from_word
from regraft._distributed.axes import Axes, Groups, mesh_of
from regraft._distributed.local_ranks import Results, on_ranks
from regraft._engine import Module, evaluate, spell
from regraft._ir.terms import GraphName, Node, TensorType
from regraft._runtime import CommContext, Program
from regraft._support.errors import Error, NoKernel

_MOST_RANKS = 64


@dataclass(frozen=True)
class Setup:
    world: int = 1
    seed: int = 0
    sizes: Mapping[str, int] = field(default_factory=dict)
    given: Mapping[str, torch.Tensor] = field(default_factory=dict)
    comparable: bool = False
    """Gives the same results at any point of a graph's sharding: a parameter's gradient is averaged
    here unless a rule has done so. The inputs, as the graph leaves them, are results too."""
    device: str = "cpu"
    """It stands for the graph's GPUs, or for the CPU in a graph that has none."""
    mesh_tags: Mapping[str, Any] = field(default_factory=dict)
    """They say which ranks get one batch, if the graph does not."""
    filled: Mapping[str, float] = field(default_factory=dict)
    """By name, the inputs that hold one number throughout."""


def outer_graphs(module: Module) -> list[str]:
    """Those that no other graph runs."""
    names = module.graphs()
    arguments = (a for name in names for node in module.nodes(name) for a in node.arguments)
    nested = {argument.name for argument in arguments if isinstance(argument, GraphName)}
    return [name for name in names if name not in nested]


def count_ranks(nodes: Sequence[Node], wanted: int | None, otherwise: int = 1) -> int:
    """A graph for a two-dimensional mesh does not tell the number of replicas, so that is 2."""
    sizes = _group_sizes(nodes)
    planned, shards = sizes.get("all"), sizes.get("shard")
    if axes := mesh_of(mesh_tags(nodes)):
        planned, shards = axes.size(), None
    world = wanted or planned or (2 * shards if shards else otherwise)
    if planned not in (None, world):
        raise Error(f"the graph is planned for {planned} ranks, not for {world}")
    if shards and (world % shards != 0 or world == shards):
        raise Error(f"the graph is planned for replicas of {shards} ranks, not for {world} ranks")
    if not isinstance(world, int) or not 1 <= world <= _MOST_RANKS:
        raise Error(f"this command starts 1 to {_MOST_RANKS} ranks, not {spell(world)}")
    return world


def mesh_tags(nodes: Sequence[Node]) -> Mapping[str, Any]:
    """Those of a parameter that records the mesh."""
    return next((node.tags for node in nodes if "mesh" in node.tags), {})


def _group_sizes(nodes: Sequence[Node]) -> dict[str, int]:
    sized = ("comm.all_gather", "comm.reduce_scatter", "comm.all_to_all")
    return {
        node.arguments[-1]: next(a for a in node.arguments if isinstance(a, int))
        for node in nodes
        if node.op.startswith(sized) and any(isinstance(a, int) for a in node.arguments)
    }


def count_stages(nodes: Sequence[Node]) -> int:
    """Of the pipeline that the graph is one stage of."""
    tags = mesh_tags(nodes)
    return axes.size(Groups.of(tags).stages) if (axes := mesh_of(tags)) else 1


def run_graph(
    module: Module, name: str, setup: Setup, later: Sequence[Module] = ()
) -> list[Results]:
    """Each rank's outputs and gradients. `later` are a pipeline's stages after the first."""
    nodes, stages = module.nodes(name), [module, *later]
    if count_stages(nodes) > len(stages):
        raise Error(
            "the graph is one stage of a pipeline, and cannot run alone: give regraft verify the "
            "sets and the graph before them"
        )
    _check_memory(nodes, setup)
    try:
        on_cpu = [Program(each, name, True, "cpu") for each in stages]
    except Error as error:
        raise NoKernel(str(error)) from None

    tags = mesh_tags(nodes) or setup.mesh_tags
    shards = max(_group_sizes(nodes).get("shard", setup.world), 1)
    sizes = [shards] if shards == setup.world else [setup.world // shards, shards]
    axes, groups = mesh_of(tags) or Axes.unnamed(*sizes), Groups.of(tags)
    others = (Groups.of(node.tags) for node in nodes if "mesh" in node.tags)

    def run_rank(rank: int, comm: CommContext) -> Results:
        place = Place(rank, axes, groups.batch)
        torch.default_generator.manual_seed(setup.seed + place.batch)
        device = f"cuda:{rank}" if setup.device == "cuda" else setup.device
        stage = place.among(groups.stages)[0] if later else 0
        own = stages[stage].nodes(name)
        inputs = Inputs(own, setup.given, setup.sizes, setup.seed, place, device, setup.filled)
        try:
            program = on_cpu[stage]
            if device != "cpu":
                torch.cuda.set_device(device)
                torch.cuda.manual_seed(setup.seed + place.batch)
                program = Program(stages[stage], name, True, device)
            return _run_step(program, own, inputs, comm, axes, setup.comparable)
        except Error:
            raise
        except Exception as error:  # a kernel in Python may raise anything
            raise Error(str(error) or type(error).__name__) from error

    return on_ranks(axes, {groups, *others}, run_rank, setup.device)


def _check_memory(nodes: Sequence[Node], setup: Setup) -> None:
    """Being killed for memory would say nothing, and the parameters alone are often too much."""
    sizes = defaultdict(int, setup.sizes)
    needed = setup.world * sum(
        math.prod(evaluate(size, sizes) for size in type.shape)
        * getattr(from_word(type.dtype), "itemsize", 1)
        for node in nodes
        if node.op in ("param", "input") and isinstance(type := node.results[0].type, TensorType)
    )
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if 2 * needed > installed:
        raise Error(
            f"the graph's parameters and inputs take {needed / 2**30:.1f} GiB, which is over "
            "half of this machine's memory: use a smaller model"
        )


def _from_its_stage(own: torch.Tensor, comm: CommContext) -> torch.Tensor:
    """The other stages' have no rows."""
    rows = int(comm.all_reduce(torch.tensor(len(own), device=own.device), False, "pp"))
    return comm.all_reduce(own if len(own) else own.new_zeros(rows, *own.shape[1:]), False, "pp")


def _run_step(
    program: Program,
    nodes: Sequence[Node],
    inputs: Inputs,
    comm: CommContext,
    axes: Axes,
    comparable: bool,
) -> Results:
    sources = [node for node in nodes if node.op in ("param", "input") and not node.in_backward]
    given = inputs.of_phase(backward=False)
    kept = {
        f"input.{key_of(node)}": value
        for node, value in zip(sources, given, strict=True)
        if comparable and node.op == "input"
    }
    produced = program.forward(given, comm)
    count = len(produced) - len(program.saved())
    results = {f"output.{index}": value for index, value in enumerate(produced[:count])}
    gradients = program.backward(produced[count:] + inputs.of_phase(backward=True), comm)
    definitions = {node.results[0].name: node for node in nodes if node.op in ("param", "input")}
    deferred = comm.exchange_deferred({})
    for line, reduced in zip((node for node in nodes if node.op == "grad"), gradients, strict=True):
        target = definitions[line.arguments[0].name]
        rows = target.tags.get("rows")
        own = deferred.get(key_of(target))
        gradient = reduced if own is None else own
        unreduced = "averaged" not in line.tags and (rows is None or rows == len(gradient))
        local = own is not None or unreduced
        groups = Groups.of(target.tags)
        if comparable and target.op == "param" and local:
            gradient = comm.all_reduce(gradient, True, groups.data)
        elif rows is not None and not local:
            gradient = comm.all_gather(gradient, rows, groups.shard)
        if "parts" in target.tags:
            split = axes.outside(target.tags.get("group", "data"))
            parts = comm.all_gather(gradient[None], target.tags["parts"], split)
            gradient = torch.cat(parts.unbind(), target.tags["split"])
        if "stage" in target.tags:
            gradient = _from_its_stage(gradient, comm)
        results[f"grad.{key_of(target)}"] = gradient
    return {
        key: torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None).to(
            "cpu", copy=True, memory_format=torch.contiguous_format
        )
        for key, value in (results | kept).items()
        if value is not None
    }
