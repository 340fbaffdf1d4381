"""Measures the peak of live tensor bytes from the allocator's own events."""

import itertools

import torch

from regraft._runtime import is_offloaded


def peak_of_step(model, optimizer, forward_and_backward):
    """What the parameters, gradients and optimizer hold now, and the most that the call adds."""
    held = [*model.parameters(), *(p.grad for p in model.parameters() if p.grad is not None)]
    held += [tensor for state in optimizer.state.values() for tensor in state.values()]
    local = (tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in held)
    resident = sum(
        tensor.untyped_storage().nbytes()
        for tensor in local
        if tensor.dim() > 0 and not is_offloaded(tensor)
    )
    if held[0].is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        forward_and_backward()
        return resident + torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        forward_and_backward()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return resident + max(itertools.accumulate(event.nbytes() for event in events))
