"""What the ranks are told when they cannot go on together."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from regraft._distributed.turns import Place

FAILURE = "an exception"
_MOST_RANKS_NAMED = 8
_MOST_SIDES_NAMED = 4
_ADVICE = (
    "\nAll must compile the same model with the same rules and options, call it equally often, "
    "and run the same backward passes. They may take different ways only inside a call of the "
    "model, and not under tensor or sequence parallelism. All must also read or write a sharded "
    "tensor if one does, as by saving it or printing its norm."
)
_LEFT_OUT = (
    "\nA rank has left out this backward pass, as when its loss raises, and waits in its next call "
    "of the model. To go on, call zero_grad and take the next batch."
)


def has_left_out_backward(places: Sequence[Place]) -> bool:
    """Whether some ranks call a model, and all others are in backward."""
    kinds = {(place.in_backward, place.may_wait) for place in places}
    return kinds == {(True, False), (False, True)}


def disagreement(by_rank: Mapping[int, Sequence[str]], left_out: bool = False) -> str:
    steps = itertools.zip_longest(*by_rank.values(), fillvalue="nothing more at this point")
    sides = defaultdict(list)
    for rank, phrase in zip(
        by_rank, next(step for step in steps if len(set(step)) > 1), strict=True
    ):
        sides[phrase].append(rank)
    lines = [f"\n  {_ranks(ranks)} to {phrase}" for phrase, ranks in sides.items()]
    raised = any(phrase.startswith(FAILURE) for phrase in sides)
    advice = _LEFT_OUT if left_out else _ADVICE * (not raised)
    return "the ranks disagree:" + "".join(lines[:_MOST_SIDES_NAMED]) + advice


def _ranks(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]} comes"
    others = len(ranks) - _MOST_RANKS_NAMED
    named = ", ".join(map(str, ranks[:_MOST_RANKS_NAMED]))
    return f"ranks {named}{f' and {others} more' * (others > 0)} come"
