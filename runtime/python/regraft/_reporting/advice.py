"""What to try next, by where a step's time and memory go."""

from collections.abc import Iterator

from regraft._reporting.course import ACTIVATIONS, BUFFERS, GRADIENTS, RESIDENT, Course
from regraft._reporting.figures import AGAIN, WHOLE, Figures

_MANY_COMPILES = 4
_LARGE_SHARE = 0.2


def advise(told: Figures, is_whole: bool) -> list[str]:
    """Of a step that has not come to its end, only the plan tells the peak."""
    course = told.measured if is_whole else told.planned
    return [*_for_speed(told), *(() if course is None else _for_memory(told, course))]


def _for_speed(told: Figures) -> Iterator[str]:
    if told.uncompiled:
        yield "Uncompiled code holds its weights until backward, and overlaps no gather."
    again = [each for each in told.compiles if each.cause != "its first call"]
    if len(again) >= _MANY_COMPILES:
        yield f"It was compiled again {len(again)} times: pass what changes as a tensor."
    if (course := told.timed) is None:
        return
    inside = course.compute_seconds + course.exposed_seconds
    if told.ranks > 1 and not {"schedule", "prefetch"} & set(told.sets):
        yield "For speed, add the set schedule, which overlaps communication with compute."
    elif told.is_cautious and AGAIN in told.weights:
        yield "This step was the largest so far, so it spent no spare memory. Later ones will."
    elif course.exposed_seconds > _LARGE_SHARE * inside and AGAIN in told.weights:
        yield "The ranks wait for the link: a larger memory_budget would gather less."
    elif course.exposed_seconds > _LARGE_SHARE * inside:
        yield "The ranks wait for the link or each other: take larger batches, of like lengths."
    if told.device == "cuda" and told.dtype == "f32":
        yield "The products are in f32: for speed, train under autocast, in bf16."
    if "fuse" not in told.sets and any("rsqrt" in g or "log_softmax" in g for g in told.graphs):
        yield "For speed, add the set fuse, with kernels for norms, activations and the loss."
    if told.device == "cpu" and (told.outside_seconds or 0) > 2 * _LARGE_SHARE * inside:
        yield "Much time passes outside the graphs: try a fused optimizer, and time the data."


def _for_memory(told: Figures, course: Course) -> Iterator[str]:
    is_whole = told.ranks > 1 and set(told.weights) <= {WHOLE} and "zero3" not in told.sets
    state = "zero3" if is_whole else "offload_optimizer"
    remedies = {
        RESIDENT: (state, "use more ranks, or train adapters"),
        BUFFERS: (
            None,
            "lower the memory_budget" if told.budget != "min" else "use a smaller model",
        ),
        ACTIVATIONS: ("recompute", "take smaller batches, and accumulate them"),
        GRADIENTS: ("zero3" if is_whole else None, "take smaller batches, or use more ranks"),
    }
    kind = max(remedies, key=course.by_kind.__getitem__)
    helping, otherwise = remedies[kind]
    if helping is not None and helping not in told.sets:
        otherwise = f"add the set {helping}" + ", with a memory_budget" * (helping != "zero3")
    yield f"Most memory goes to {kind}. For less, {otherwise}."
