import torch


def peak_bytes(function):
    """The most memory that torch's CPU allocator has lent to `function` at one time."""
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as p:
        function()
    events = [e for e in p.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())
