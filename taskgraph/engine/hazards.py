"""The uses of buffers by segments that are not yet issued, and the edges between those."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

from taskgraph.engine.flow import Flow
from taskgraph.engine.segments import Segment
from taskgraph.graph.buffers import Access, Storage
from taskgraph.graph.history import History
from taskgraph.graph.nodes import Node

_storage_of = attrgetter("storage")


@dataclass(slots=True)
class Users:
    """The waiting segments that use one buffer."""

    history: History[Segment]
    segments: OrderedDict[Segment, None]
    alone: int = 0
    alone_writing: int = 0
    """The accesses by nodes that stand alone and may wait for long."""


class Hazards:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self.users: dict[Storage, Users] = {}

    def add(self, segment: Segment) -> None:
        """A node alone is compared by its rows. A longer segment counts as using whole buffers."""
        accesses = segment.accesses = [access for node in segment.unissued for access in node.accesses]
        if not segment.alone:
            written = {access.storage for access in accesses if access.writes}
            storages = dict.fromkeys(map(_storage_of, accesses))
            segment.accesses = [Access(each, 0, each.nbytes, True, each in written) for each in storages]
        for access in segment.accesses:
            if (users := self.users.get(access.storage)) is None:
                users = self.users[access.storage] = Users(History(self._join), OrderedDict())
            users.segments[segment] = None
            users.alone += segment.may_wait_long
            users.alone_writing += segment.may_wait_long and access.writes
            for earlier in users.history.add(segment, access):
                self._flow.follow(earlier, segment)

    def remove(self, segment: Segment) -> list[Storage]:
        """Returns the buffers that nothing waits to use now."""
        unused = []
        for access in segment.accesses or ():
            if (users := self.users.get(access.storage)) is None:
                continue
            users.segments.pop(segment, None)
            if users.segments:
                users.history.remove(segment, access)
                users.alone -= segment.may_wait_long
                users.alone_writing -= segment.may_wait_long and access.writes
            else:
                del self.users[access.storage]
                unused.append(access.storage)
        segment.accesses = segment.positions = None
        return unused

    def meets(self, node: Node) -> bool:
        return not self.users.keys().isdisjoint(map(_storage_of, node.accesses))

    def upcoming(self, storage: Storage) -> Iterator[Node]:
        """The nodes that wait to use a buffer, as declared."""
        for segment in self.users[storage].segments if storage in self.users else ():
            if segment.positions is None:
                segment.positions = {}
                for node in segment.unissued:
                    for used in {access.storage for access in node.accesses}:
                        segment.positions.setdefault(used, []).append(node)
            nodes = segment.positions.get(storage, [])
            yield from nodes[bisect_left(nodes, segment.next, key=attrgetter("id")) :]

    def _join(self, segments: list[Segment]) -> Segment:
        """A segment without nodes, which counts as issued once these are."""
        joint = Segment(segments[0].scope, segments[0].first)
        for earlier in segments:
            self._flow.follow(earlier, joint)
        joint.issued = not joint.blockers
        return joint
