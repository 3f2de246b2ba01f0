"""Where each span goes on a timeline, in Perfetto and in pictures alike."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from taskgraph.pictures.stages import STAGES, stage_of_kind
from taskgraph.trace.records import Span, Timing

MEANINGS: dict[Timing, str] = {
    "device": "measured by the device's clock",
    "submission": "ran somewhere within this interval, among other work",
    "watched": "ran somewhere within this interval, as seen from the host",
    "host": "measured by the host's clock",
    "estimated": "estimated, not measured",
}


class Track(NamedTuple):
    device: int | None
    """None is the host."""
    stage: str


def stage_of(span: Span) -> str:
    if span.kind == "host_copy":
        return "array to staging" if span.direction == "upload" else "staging to array"
    return stage_of_kind(span.kind)


def by_track(spans: Iterable[Span]) -> dict[Track, list[Span]]:
    """The host's tracks come first, then each device's."""
    tracks: defaultdict[Track, list[Span]] = defaultdict(list)
    for span in spans:
        tracks[Track(span.device, stage_of(span))].append(span)
    order = sorted(tracks, key=lambda each: (each.device is not None, each.device, STAGES.index(each.stage)))
    return {track: tracks[track] for track in order}


def lanes(intervals: Sequence[tuple[float, float]]) -> list[int]:
    """For each interval, the lowest lane in which it overlaps no other."""
    chosen = [0] * len(intervals)
    taken: list[tuple[float, int]] = []
    vacant: list[int] = []
    for index in sorted(range(len(intervals)), key=intervals.__getitem__):
        start, end = intervals[index]
        while taken and taken[0][0] <= start:
            heapq.heappush(vacant, heapq.heappop(taken)[1])
        chosen[index] = heapq.heappop(vacant) if vacant else len(taken)
        heapq.heappush(taken, (end, chosen[index]))
    return chosen


def covered(spans: Iterable[Span]) -> float:
    """The seconds during which at least one of them ran."""
    seconds, reached = 0.0, float("-inf")
    for started, ended in sorted((span.started, span.ended) for span in spans):
        seconds += max(ended - max(started, reached), 0.0)
        reached = max(reached, ended)
    return seconds
