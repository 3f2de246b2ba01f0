"""Places boxes in layers, with igraph's Sugiyama layout to keep arrows from crossing."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import igraph
import numpy as np
from numpy.typing import NDArray

BOX_HEIGHT = 30
_PAGE_WIDTH = 700
_BETWEEN_LAYERS, _BETWEEN_BOXES = 30, 10

Points = NDArray[np.float64]
Arrow = tuple[int, int]


@dataclass(frozen=True)
class Layout:
    """In points, from the top left."""

    width: float
    height: float
    centres: Points
    curves: dict[Arrow, Points]
    """The control points of each arrow's cubic curves."""
    flow: Points
    """The direction from one layer to the next."""


def lay_out(widths: Sequence[float], arrows: Sequence[Arrow]) -> Layout:
    """From left to right, unless that is too wide and downwards is less so."""
    layers = _layers(len(widths), [(min(arrow), max(arrow)) for arrow in arrows])
    # An arrow gets a vertex in each layer that it passes. igraph's own routes are wrong for some graphs.
    chains = {}
    for source, target in arrows:
        passed = range(layers[source], layers[target], 1 if source < target else -1)[1:]
        chains[source, target] = [source, *range(len(layers), len(layers) + len(passed)), target]
        layers += passed
    links = {
        (a, b) if layers[a] < layers[b] else (b, a)
        for chain in chains.values()
        for a, b in itertools.pairwise(chain)
    }
    placed = igraph.Graph(len(layers), sorted(links), directed=True).layout_sugiyama(layers)
    slots = np.array([x for x, _ in placed.coords])
    sizes = np.zeros((len(layers), 2))
    sizes[: len(widths)] = np.column_stack([widths, [BOX_HEIGHT] * len(widths)])
    options = [_measure(np.array(layers), slots - slots.min(), sizes, chains, axis) for axis in (0, 1)]
    return min(options, key=lambda layout: max(layout.width, _PAGE_WIDTH))


def _layers(count: int, forward: Iterable[Arrow]) -> list[int]:
    """Each box as early as it can be, except that a source stands just before its first use."""
    layers, forward = [0] * count, sorted(forward)
    for source, target in forward:
        layers[target] = max(layers[target], layers[source] + 1)
    for source, arrows in itertools.groupby(forward, key=lambda arrow: arrow[0]):
        if not layers[source]:
            layers[source] = min(layers[target] for _, target in arrows) - 1
    return layers


def _measure(
    layers: NDArray[np.int_], slots: Points, sizes: Points, chains: dict[Arrow, list[int]], axis: int
) -> Layout:
    """With the layers along `axis`."""
    depths = np.zeros(layers.max() + 1)
    np.maximum.at(depths, layers, sizes[:, axis])
    middles = np.cumsum(depths + _BETWEEN_LAYERS) - _BETWEEN_LAYERS - depths / 2
    breadth = sizes[:, 1 - axis].max()
    flow = np.eye(2)[axis]
    centres = np.outer(middles[layers], flow)
    centres[:, 1 - axis] = slots * (breadth + _BETWEEN_BOXES) + breadth / 2
    curves = {}
    for (source, target), chain in chains.items():
        heading = flow if source < target else -flow
        # An arrow that goes back keeps to one side of any that comes forth.
        aside = flow[::-1] * (0 if source < target else 8)
        points = [centres[source] + heading * sizes[source] / 2]
        for vertex, following in itertools.pairwise(chain):
            leaves = centres[vertex] + heading * depths[layers[vertex]] / 2
            arrives = centres[following] - heading * depths[layers[following]] / 2
            bend = heading * _BETWEEN_LAYERS * 0.6
            points += [points[-1], leaves, leaves, leaves + bend, arrives - bend, arrives]
        end = centres[target] - heading * sizes[target] / 2
        curves[source, target] = np.array([*points, points[-1], end, end]) + aside
    width, height = (centres + np.maximum(sizes / 2, 1)).max(axis=0)
    return Layout(width, height, centres, curves, flow)
