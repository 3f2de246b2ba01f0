"""What a node is still waiting for. Slow, and only for error messages."""

from collections import defaultdict
from itertools import islice

from taskgraph.engine.flow import Flow
from taskgraph.engine.segments import Segment
from taskgraph.engine.states import CALLING, PARKED, READY
from taskgraph.graph.nodes import Compute, Join, Run, Signal

_MOST_SEARCHED = 50_000


def obstacles(flow: Flow, id: int) -> list[Segment]:
    """The segments that it waits for, directly or not, which themselves wait for no other."""
    if id not in flow.unfinished:
        return []
    before: defaultdict[Segment, list[Segment]] = defaultdict(list)
    for earlier in dict.fromkeys(islice(flow.unfinished.values(), _MOST_SEARCHED)):
        for later in (
            *(earlier.followers or ()),
            *flow.watchers.get(earlier.stop - 1, ()),
            *filter(None, [earlier.run]),
        ):
            before[later].append(earlier)
    found, stack = [], [flow.unfinished[id]]
    visited = set(stack)
    while stack and len(visited) < _MOST_SEARCHED:
        current = stack.pop()
        direct = [
            *before[current],
            *(flow.unfinished[each] for each in current.gates if each in flow.unfinished),
        ]
        if isinstance(current.node(current.first), Join):
            direct += [
                each for each in islice(current.scope.segments, _MOST_SEARCHED) if each.first < current.first
            ]
        if not direct:
            found.append(current)
        stack += [earlier for earlier in direct if earlier not in visited]
        visited.update(direct)
    return sorted(found, key=lambda each: (each.issued, each.first))


def state(segment: Segment) -> str:
    node = segment.node(min(segment.next, segment.stop - 1))
    if isinstance(node, Signal):
        return "has not been set"
    if isinstance(node, Join | Run):
        return "waits for earlier nodes"
    if segment.state is CALLING:
        return "is running on the host"
    if segment.issued:
        return "is queued for the device, or running there"
    if segment.state is PARKED:
        return (
            "waits for its kernel to be compiled, or for its data"
            if isinstance(node, Compute)
            else "waits for its data"
        )
    return "waits for device memory, or for its turn" if segment.state is READY else "waits for its turn"
