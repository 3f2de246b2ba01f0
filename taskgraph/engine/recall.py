"""Fails nodes that have been issued: for a cancellation, a changed source, or a lost device.

The executors pause meanwhile. What depends on a node that is not submitted is not submitted either, so it
can be found and skipped too. Blocks stay where they were put, since skipping work harms no later use.
"""

from collections.abc import Callable, Iterator, Sequence

from taskgraph.engine.devices import Device
from taskgraph.engine.drafts import Draft
from taskgraph.engine.failures import Failure
from taskgraph.engine.flow import Flow
from taskgraph.engine.memory.contents import Contents, Faults, fault_in, mark
from taskgraph.engine.protocol import Outside
from taskgraph.engine.segments import Segment
from taskgraph.graph.nodes import Compute, Fetch, Free, Node, Send
from taskgraph.graph.ranges import Ranges

Verdict = Callable[[Segment, int, int, bool], Failure | None]
"""Why a node fails, if it does, given its segment, its id, its device, and whether it is submitted."""


def recall(
    devices: Sequence[Device],
    flow: Flow,
    contents: Contents,
    outside: Outside,
    verdict: Verdict,
    among: list[Segment] | None,
) -> None:
    """`among` are the only segments that the verdict can fail, if that is known."""
    submitted = [outside.pause(device.index) for device in devices]
    for device in devices:
        device.line.flush()
    skipped: dict[int, Failure] = {}
    spoiled: Faults = {}
    for batch, segment, id, node in _issued_nodes(devices, among):
        failure = None
        if type(node) is not Free and id not in segment.failures:
            failure = verdict(
                segment, id, batch.device, batch.number <= submitted[batch.device][batch.express]
            )
            if failure is None and skipped:
                after = (
                    skipped.get(each) for each in segment.declared.after.get(id, ()) if isinstance(each, int)
                )
                cause = next(filter(None, after), None) or fault_in(spoiled, node.accesses)
                failure = cause and segment.scope.inherit(cause, id)
        if failure is not None:
            skipped[id] = failure
            flow.fail(segment, id, failure)
            batch.kernels -= type(node) is Compute
            if isinstance(node, Send) or (isinstance(node, Fetch) and node.counted and node.region):
                batch.transferred -= node.accesses[0].nbytes
        if skipped:
            mark(spoiled, node.accesses, failure and failure.as_fault(node, segment.scope.owner))
    for storage, ranges in spoiled.items():
        if storage in contents.backups or contents.is_resident(storage):
            for start, stop, fault in ranges.pieces():
                if fault is not None:
                    contents.faults.setdefault(storage, Ranges(None)).set(start, stop, fault)
    for device in devices:
        outside.resume(device.index, list(skipped))


def _issued_nodes(
    devices: Sequence[Device], among: list[Segment] | None
) -> Iterator[tuple[Draft, Segment, int, Node]]:
    if among is None or any(map(_may_reach_others, among)):
        lines = [line for device in devices for line in (device.ordinary, device.express)]
        parts = [part for line in lines for batch in line.posted for part in batch.parts]
    else:
        parts = [part for segment in among for part in segment.parts if not part[4].finished]
    for _, segment, start, stop, batch in sorted(parts):
        for id in range(start, stop):
            yield batch, segment, id, segment.node(id)


def _may_reach_others(segment: Segment) -> bool:
    accesses = (access for node in segment.nodes(segment.first) for access in node.accesses)
    return segment.scope.owner.is_shared or any(
        each.writes and each.storage.owner.is_shared for each in accesses
    )
