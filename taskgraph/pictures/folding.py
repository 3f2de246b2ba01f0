"""Folds a graph of any size into a few boxes. A loop's nodes come from the same lines, so those go first."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import networkx

_MOST_BOXES = 60
_MOST_ARROWS = 150

Attributes = Mapping[str, Any]
Likeness = Callable[[Attributes, float], Hashable]
"""Gets a node and how far into the graph it was declared, from 0 to 1. Equal answers share a box."""

_LEVELS: dict[str, Likeness] = {
    "": lambda node, position: position,
    "declaring line and name": lambda node, _: (node["kind"], node["declared_at"], stem(node["name"])),
    "declaring line": lambda node, _: (node["kind"], node["declared_at"]),
    "kind and position": lambda node, position: (node["kind"], int(position * 8)),
    "kind": lambda node, _: node["kind"],
}


@dataclass(frozen=True)
class Folded:
    by: str
    """What the nodes of a box have in common. Empty if each node has its own."""
    boxes: list[list[Attributes]]
    arrows: dict[tuple[int, int], Counter[str]]
    """Between boxes, or within one: how many edges there are for each reason."""


def fold(network: "networkx.DiGraph[int]") -> Folded:
    for by, likeness in _LEVELS.items():
        groups: defaultdict[Hashable, list[int]] = defaultdict(list)
        for index, node in network.nodes(data=True):
            groups[likeness(node, index / len(network))].append(index)
        box_of = {index: box for box, group in enumerate(groups.values()) for index in group}
        arrows: defaultdict[tuple[int, int], Counter[str]] = defaultdict(Counter)
        for earlier, later, reason in network.edges(data="reason"):
            arrows[box_of[earlier], box_of[later]][reason] += 1
        folded = Folded(by, [[network.nodes[index] for index in group] for group in groups.values()], arrows)
        if len(groups) <= _MOST_BOXES and len(arrows) <= _MOST_ARROWS:
            break
    return folded


def stem(name: str) -> str:
    """The same for "tile 3" and "tile 14"."""
    return re.sub(r"\d+", "#", name)
