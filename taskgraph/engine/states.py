"""The states of a segment, and every move between them.

The rules:
- A segment starts as BLOCKED, and is READY once nothing that it follows stands in its way.
- Device work is then ISSUED: it has its memory, and its operations stand in batches in an order that is
  right. Later device work needs no more than that. Anything on the host needs it FINISHED.
- A READY segment that must wait for a batch or a compile is PARKED, and others pass it meanwhile.
- A function is CALLING: a host step's, an upload's before it is issued, and a download's afterwards.
- Failure is no state. A failed node's event is done at once, but the node keeps its place and goes through
  the same states, doing nothing. That keeps its neighbours in order.
"""

from enum import StrEnum


class State(StrEnum):
    BLOCKED = "blocked"
    READY = "ready"
    PARKED = "parked"
    CALLING = "calling"
    ISSUED = "issued"
    FINISHED = "finished"


BLOCKED, READY, PARKED, CALLING, ISSUED, FINISHED = State

TRANSITIONS: dict[State, dict[str, State]] = {
    BLOCKED: {"unblock": READY},
    READY: {"issue": ISSUED, "park": PARKED, "call": CALLING, "finish": FINISHED},
    PARKED: {"wake": READY},
    CALLING: {"wake": READY, "finish": FINISHED},
    ISSUED: {"call": CALLING, "finish": FINISHED},
    FINISHED: {},
}
