"""Decides what a trace's picture shows."""

from taskgraph.pictures.chart import Block, Chart, Level, Row
from taskgraph.pictures.text import counted, printable
from taskgraph.trace.analysis import elapsed
from taskgraph.trace.bars import Bar, bars_of
from taskgraph.trace.records import NODE_KINDS, Records
from taskgraph.trace.tracks import MEANINGS, Track, by_track
from taskgraph.units import format_seconds

_GRAINS = 300


def chart_of(trace: Records) -> Chart:
    length, several = elapsed(trace.spans) or 1e-3, len(trace.devices) > 1
    timings = {span.timing for span in trace.spans}
    pale = MEANINGS["estimated"] if "estimated" in timings else "ran somewhere within"
    return Chart(
        title=_title(trace),
        begin=min((span.queued for span in trace.spans), default=0.0),
        length=length,
        rows=[
            Row(_row_name(track, several), track.stage, [*map(_block, bars_of(spans, length / _GRAINS))])
            for track, spans in by_track(trace.spans).items()
        ],
        memory=[
            [Level(each.time, each.held, each.buffers) for each in trace.memory if each.device == index]
            for index in range(len(trace.devices))
        ],
        memory_limit=trace.memory_limit,
        solid_means="measured" if timings & {"device", "host"} else None,
        pale_means=pale if timings - {"device", "host"} else None,
    )


def _block(bar: Bar) -> Block:
    return Block(bar.started, bar.ended, bar.lane, bar.measured, bar.failed, bar.label(), bar.details())


def _title(trace: Records) -> str:
    nodes = counted(sum(span.kind in NODE_KINDS for span in trace.spans), "node")
    estimated = "Estimate: " if any(span.timing == "estimated" for span in trace.spans) else ""
    names = [printable(name, 70) for name in trace.devices]
    devices = f" {names[0]}" if len(names) == 1 else "".join(f"\n{i}: {name}" for i, name in enumerate(names))
    return f"{estimated}{nodes} in {format_seconds(elapsed(trace.spans))} on{devices}"


def _row_name(track: Track, several: bool) -> str:
    return f"{track.stage} {track.device}" if several and track.device is not None else track.stage
