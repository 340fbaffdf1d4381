"""Finds ranks that have changed their own parts of a weight in different ways.

Elementwise calls do not communicate, so a number that differs between the ranks, such as a learning
rate, would go unnoticed. Each part carries a digest of the numbers and the writes that have made
it, and the ranks compare those of their parameters when they next meet.
"""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch.distributed.tensor import DTensor

from regraft._distributed.collective_checker import CollectiveChecker
from regraft._distributed.placement import local_part
from regraft._support.errors import Error

_KEY = "regraft_history"


def digest_of(operands: Iterable[object], reads_scalars: bool) -> list[object]:
    """What the ranks must have alike among an elementwise call's operands."""
    found: list[object] = []
    for operand in operands:
        if isinstance(operand, DTensor):
            if history := _history(operand):
                found.append(history)
            continue
        if reads_scalars and isinstance(operand, torch.Tensor) and not operand.is_meta:
            operand = operand.item()
        if isinstance(operand, int | float | complex):
            found.append(operand * 0.5 if operand == operand else 0)  # -1 and -2 hash alike
    return found


def record(part: torch.Tensor, causes: Sequence[object]) -> None:
    vars(part)[_KEY] = hash(tuple(causes)) if causes else 0


def forget(tensor: torch.Tensor) -> None:
    vars(local_part(tensor)).pop(_KEY, None)


def combined(parameters: Iterable[torch.Tensor]) -> int:
    """It fits an announcement."""
    return hash(tuple(map(_history, parameters))) % 2**48


def require_alike(
    checker: CollectiveChecker, parameters: Mapping[str, torch.Tensor], by_rank: Iterable[float]
) -> None:
    """Given what `combined` is on each rank. All raise or none."""
    if len(set(by_rank)) == 1:
        return
    own = {name: _history(parameter) for name, parameter in parameters.items()}
    everyone = checker.collect("the report on writes", own)
    name = next(name for name in own if len({theirs.get(name) for theirs in everyone}) > 1)
    for parameter in parameters.values():
        forget(parameter)
    raise Error(
        f"the ranks have changed {name} in different ways, so it is no longer one model's weight. "
        "All must take the same optimizer steps and make the same writes, with the same numbers: "
        "all_reduce a loss or a statistic before it decides a learning rate, a scale or whether "
        "to step. Then start again from a checkpoint."
    )


def _history(tensor: torch.Tensor) -> int:
    return vars(local_part(tensor)).get(_KEY, 0)  # type: ignore[no-any-return]
