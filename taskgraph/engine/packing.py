"""What a device cannot do in place goes through a temporary block, where the bytes lie packed.

That is a transfer or a fill of a view with gaps, a copy within one buffer, and a kernel's use of a view that
is not aligned. A temporary is a buffer like any other, which lives only while its node is being issued.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from taskgraph.engine.batches import MOVE, PAINT, RUNS, Block
from taskgraph.engine.devices import Device
from taskgraph.engine.memory.residency import Obstacle, Residency
from taskgraph.engine.runs import Runs
from taskgraph.graph.buffers import Access, Storage, overwriting
from taskgraph.graph.layouts import Layout
from taskgraph.graph.nodes import Compute, Copy, Fetch, Fill, Node, Send
from taskgraph.host.forms import Region
from taskgraph.units import KiB

SMALLEST_PIECE = 64 * KiB
_BYTE = np.dtype(np.uint8)


class Packing:
    def __init__(self, residency: Residency) -> None:
        self._bring, self._drop = residency.bring, residency.contents.drop

    def bring_first(self, node: Node, device: Device) -> Obstacle:
        """Bring the node's buffers before its temporaries, with nothing counted as written.

        It may yet be delayed, and each try would otherwise void a copy that another device waits for.
        """
        return self._bring(node, [replace(each, reads=True, writes=False) for each in node.accesses], device)

    def send(self, node: Send, region: Region, device: Device) -> Obstacle:
        (access,), line = node.accesses, device.line
        temporary = _for_pieces(node, device)
        if obstacle := self._bring_with(node, [temporary], device):
            return obstacle
        packed, block = device.resident[temporary], device.resident[access.storage]
        for piece in _packed_runs(access).reverse().cut(lambda piece: piece.nbytes <= packed.size):
            _, batch = line.upload(node.id, region, packed, 0, piece.nbytes, piece.source)
            is_last = piece.source + piece.nbytes == access.nbytes
            if is_last and region.sample is not None and not node.segment.awaits_writer:
                batch.checks.append((node.id, region))
            _move(node, packed, block, piece._replace(source=0), device)
        self._drop(temporary)
        return None

    def fetch(self, node: Fetch, region: Region, device: Device) -> Obstacle:
        (access,), temporary = node.accesses, _for_pieces(node, device)
        if obstacle := self._bring_with(node, [temporary], device):
            return obstacle
        packed, block = device.resident[temporary], device.resident[access.storage]
        for piece in _packed_runs(access).cut(lambda piece: piece.nbytes <= packed.size):
            _move(node, block, packed, piece._replace(target=0), device)
            device.line.download(node.id, region, packed, 0, piece.nbytes, piece.target)
        self._drop(temporary)
        return None

    def fill(self, node: Fill, layout: Layout, device: Device) -> Obstacle:
        (access,), nbytes = node.accesses, max(len(node.pattern), layout.itemsize)
        if obstacle := self._bring_with(node, [temporary := temporary_for(node, nbytes)], device):
            return obstacle
        once = device.resident[temporary]
        device.line.write(once, (PAINT, node.id, once, 0, nbytes, node.pattern))
        _move(node, once, device.resident[access.storage], repeating(nbytes, access.start, layout), device)
        self._drop(temporary)
        return None

    def copy(self, node: Copy, device: Device) -> Obstacle:
        source, target = node.accesses
        if source.storage is target.storage and (obstacle := self.bring_first(node, device)):
            return obstacle
        runs = runs_between(source, target)
        # For a short one within a buffer, the backend has a little scratch of its own.
        if source.storage is not target.storage or (
            not runs.axes and min(runs.width, _room(device)) < SMALLEST_PIECE
        ):
            if obstacle := self._bring(node, node.accesses, device):
                return obstacle
            _move(node, device.resident[source.storage], device.resident[target.storage], runs, device)
            return None
        # Piece by piece is right if no piece is written over one that has yet to be read.
        is_shift = all(axis.source_stride == axis.target_stride for axis in runs.axes)
        in_pieces = is_shift or source.stop <= target.start or target.stop <= source.start
        temporary = _for_pieces(node, device) if in_pieces else temporary_for(node, runs.nbytes)
        if obstacle := self._bring_with(node, [temporary], device):
            return obstacle
        packed, block = device.resident[temporary], device.resident[source.storage]
        pieces = list(runs.cut(lambda piece: piece.nbytes <= packed.size))
        for piece in pieces if target.start < source.start else reversed(pieces):
            _move(node, block, packed, piece.packing(), device)
            _move(node, packed, block, piece.unpacking(), device)
        self._drop(temporary)
        return None

    def align(self, node: Compute, device: Device) -> Obstacle | tuple[Access, ...]:
        """The accesses to bind, with a copy in place of each view that the device cannot bind."""
        views = node.launch.unaligned(node.accesses, device.tuning.alignments)
        temporaries = {view: temporary_for(node, view.nbytes) for view in views}
        if obstacle := self._bring_with(node, list(temporaries.values()), device):
            return obstacle
        for view, temporary in temporaries.items():
            block = device.resident[temporary]
            if view.nbytes % 4:  # the kernel sees the whole of the last word
                device.line.write(block, (PAINT, node.id, block, block.size - 4, 4, b"\0"))
            _move(node, device.resident[view.storage], block, Runs(view.start, 0, view.nbytes), device)
        return tuple(
            replace(each, storage=temporaries[each], start=0, stop=each.nbytes) if each in views else each
            for each in node.accesses
        )

    def write_back(self, node: Compute, bound: Sequence[Access], device: Device) -> None:
        """Copy what the kernel wrote from the temporaries of `align` to the views, in the same batch."""
        copies = {
            copy.storage: view for copy, view in zip(bound, node.accesses, strict=True) if copy is not view
        }
        for temporary, view in copies.items():
            if view.writes:
                packed, block = device.resident[temporary], device.resident[view.storage]
                move = MOVE, node.id, packed, 0, block, view.start, view.nbytes
                device.line.add_work(move, packed, block, view.nbytes)
            self._drop(temporary)

    def _bring_with(self, node: Node, temporaries: list[Storage], device: Device) -> Obstacle:
        obstacle = self._bring(node, [*node.accesses, *map(overwriting, temporaries)], device)
        for temporary in temporaries if obstacle else ():
            self._drop(temporary)
        return obstacle


def temporary_for(node: Node, nbytes: int) -> Storage:
    return Storage((nbytes,), _BYTE, nbytes, f"temporary for {node.name}", node.origin, node.owner)


def padding_after(target: Access) -> int:
    """The bytes to zero after a write: the rest of a buffer's last word, which kernels can see."""
    storage, stop = target.storage, target.stop
    return -stop % 4 if stop == storage.nbytes and not storage.adopted else 0


def _room(device: Device) -> int:
    """What a temporary can have without a spill, and without taking all from staging."""
    return (device.ledger.capacity - device.ledger.live) // 2


def _for_pieces(node: Node, device: Device) -> Storage:
    """A temporary whose size is a power of two, so that views of many sizes can use the same block."""
    at_least = max(min(SMALLEST_PIECE, device.ledger.capacity - node.nbytes), 16)
    at_most = 1 << max(min(device.tuning.piece, _room(device)), at_least).bit_length() - 1
    return temporary_for(node, min(1 << (node.accesses[0].nbytes - 1).bit_length(), at_most))


def runs_between(source: Access, target: Access) -> Runs:
    if (either := source.layout or target.layout) is None:
        return Runs(source.start, target.start, source.nbytes)
    packed = Layout.packed(either.shape, either.itemsize)
    return Runs.between(source.start, source.layout or packed, target.start, target.layout or packed)


def repeating(nbytes: int, start: int, layout: Layout) -> Runs:
    """From the first bytes of a block, again and again, to all of a view."""
    strides = Layout.packed(layout.shape, layout.itemsize).strides
    repeated = layout._replace(strides=tuple(stride * (stride < nbytes) for stride in strides))
    return Runs.between(0, repeated, start, layout)


def _packed_runs(view: Access) -> Runs:
    """From the view to its bytes as the host's side counts them."""
    return runs_between(view, replace(view, start=0, layout=None))


def _move(node: Node, source: Block, target: Block, runs: Runs, device: Device) -> None:
    device.line.close_if_full()
    whole = MOVE, node.id, source, runs.source, target, runs.target, runs.width
    device.line.add_work(
        (RUNS, node.id, source, target, runs) if runs.axes else whole, source, target, runs.nbytes
    )
