"""The picture of a graph or a plan. A plan's has its live bytes at each step under it."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.patches import FancyBboxPatch, PathPatch, Polygon
from matplotlib.path import Path
from matplotlib.ticker import MaxNLocator

from taskgraph.pictures.canvas import ALARM, BUFFERS, Canvas, scale_in_bytes, text_width
from taskgraph.pictures.folding import Attributes, fold, stem
from taskgraph.pictures.layout import BOX_HEIGHT, Points, lay_out
from taskgraph.pictures.stages import COLOURS, stage_of_kind
from taskgraph.pictures.text import counted, listed, printable
from taskgraph.units import format_bytes

if TYPE_CHECKING:
    import networkx

_LONGEST_NAME = 28
_CURVE_HEIGHT, _CURVE_WIDTH, _CURVE_GAP = 70, 320, 34
_CURVE_COLUMNS = 300
_LINE = "#868e98"


def draw(network: "networkx.DiGraph[int]", canvas: Canvas) -> None:
    folded = fold(network)
    folding = f", folded by {folded.by}" if folded.by else ""
    title = f"{counted(len(network), 'node')}, {counted(network.size(), 'edge')}{folding}"
    if not network:
        canvas.figure.text(0, 0, title)
        return
    labels = [_label(box) for box in folded.boxes]
    widths = [max(text_width(name), text_width(more) * 0.85) + 12 for name, more in labels]
    layout = lay_out(widths, [(source, target) for source, target in folded.arrows if source != target])
    steps = sorted((node for _, node in network.nodes(data=True) if "step" in node), key=lambda n: n["step"])
    peak = max(steps, key=lambda node: node["live_bytes"], default=None)

    below = _CURVE_HEIGHT + _CURVE_GAP if steps else 0
    width, height = max(layout.width, _CURVE_WIDTH), layout.height + below
    canvas.resize(width, height)
    axes = canvas.figure.add_axes((0, below / height, 1, layout.height / height))
    axes.set(xlim=(0, width), ylim=(layout.height, 0))
    axes.set_axis_off()
    axes.set_title(title, pad=10)
    for (source, target), curve in layout.curves.items():
        heading = layout.flow if source < target else -layout.flow
        _draw_arrow(canvas, axes, curve, heading, folded.arrows[source, target])
    for index, box in enumerate(folded.boxes):
        tip = canvas.tip(_details(box, folded.arrows.get((index, index), Counter()).total()))
        colour = COLOURS[stage_of_kind(box[0]["kind"])]
        outline = ALARM if any(node is peak for node in box) else colour
        _draw_box(axes, layout.centres[index], widths[index], labels[index], colour, outline, tip)
    if peak is not None:
        _draw_curve(canvas.figure.add_axes((0, 0, 1, _CURVE_HEIGHT / height)), steps, peak)


def _label(box: Sequence[Attributes]) -> tuple[str, str]:
    first = box[0]
    names = {node["name"] for node in box}
    name = first["name"] if len(names) == 1 else stem(first["name"])
    name = name if len(set(map(stem, names))) == 1 else f"{first['name']}, …"
    if len(box) > 1:
        return printable(name, _LONGEST_NAME), f"{len(box):,} \N{MULTIPLICATION SIGN} {first['kind']}"
    step = f"{first['step']}: " if "step" in first else ""
    size = f", {format_bytes(first['size'])}" if first["size"] else ""
    return printable(name, _LONGEST_NAME), f"{step}{first['kind']}{size}"


def _details(box: Sequence[Attributes], inner_edges: int) -> list[str]:
    most = "up to " if len(box) > 1 else ""
    lines = [
        listed(list(dict.fromkeys(node["name"] for node in box))) if most else box[0]["name"],
        counted(len(box), f"{box[0]['kind']} node") + f", needing {most}" + _largest(box, "size"),
        *(f"declared at {line}" for line in list(dict.fromkeys(node["declared_at"] for node in box))[:4]),
    ]
    if "step" in box[0]:
        steps = sorted(node["step"] for node in box)
        when = f"steps {steps[0]:,} to {steps[-1]:,}" if most else f"step {steps[0]:,}"
        lines.append(f"{when}, with {most}{_largest(box, 'live_bytes')} alive")
    if devices := sorted({node.get("device") for node in box} - {None}, key=str):
        lines.append(f"on device {', '.join(map(str, devices))}")
    return [*lines, f"{counted(inner_edges, 'edge')} among them"] if inner_edges else lines


def _largest(box: Sequence[Attributes], size: str) -> str:
    return format_bytes(max(node[size] for node in box))


def _draw_box(
    axes: Axes, centre: Points, width: float, label: tuple[str, str], colour: str, outline: str, tip: str
) -> None:
    x, y = centre
    box = FancyBboxPatch(
        (x - width / 2, y - BOX_HEIGHT / 2), width, BOX_HEIGHT, "round,pad=0,rounding_size=4"
    )
    box.set(facecolor=to_rgba(colour, 0.3), edgecolor=outline, linewidth=1.3, clip_on=False, url=tip)
    axes.add_artist(box)
    axes.text(x, y - 2, label[0], ha="center")
    axes.text(x, y + 10, label[1], ha="center", size=7.5, alpha=0.8)


def _draw_arrow(canvas: Canvas, axes: Axes, curve: Points, heading: Points, reasons: Counter[str]) -> None:
    """Dashed if it only keeps an order, and no data passes along it."""
    tip = canvas.tip(f"{reason} ({count:,})" if count > 1 else reason for reason, count in reasons.items())
    dashes = "-" if reasons.keys() & {"read after write", "host array"} else "--"
    path = Path(curve, [Path.MOVETO, *[Path.CURVE4] * (len(curve) - 1)])
    axes.add_artist(PathPatch(path, fill=False, color=_LINE, linestyle=dashes, clip_on=False))
    # Wider and unseen, to hover over.
    axes.add_artist(PathPatch(path, fill=False, color=_LINE, alpha=0.01, lw=6, clip_on=False, url=tip))
    base, across = curve[-1] - 5 * heading, 2.5 * heading[::-1]
    axes.add_artist(Polygon([curve[-1], base + across, base - across], color=_LINE, lw=0, clip_on=False))


def _draw_curve(axes: Axes, steps: Sequence[Attributes], peak: Attributes) -> None:
    starts = np.arange(0, len(steps), -(-len(steps) // _CURVE_COLUMNS))
    highest = np.maximum.reduceat([node["live_bytes"] for node in steps], starts)
    axes.stairs(highest, np.append(starts, len(steps)) - 0.5, fill=True, color=BUFFERS, alpha=0.85, lw=0)
    axes.plot(peak["step"], peak["live_bytes"], "o", color=ALARM, markersize=4, clip_on=False)
    axes.set(xlim=(-0.5, len(steps) - 0.5), xlabel="step")
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    axes.set_title(f"Buffers alive; the peak, in red, is {format_bytes(peak['live_bytes'])}")
    scale_in_bytes(axes, max(peak["live_bytes"], 16))
