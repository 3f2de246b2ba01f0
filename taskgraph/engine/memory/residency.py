"""Brings a node's buffers onto its device: finds blocks for them, and spills others to make room."""

from collections.abc import Sequence

from taskgraph.engine.batches import Block
from taskgraph.engine.devices import Device
from taskgraph.engine.drafts import Draft
from taskgraph.engine.failures import Failure
from taskgraph.engine.hazards import Hazards
from taskgraph.engine.memory.admission import BUFFER_SHARE, Admission, Delay
from taskgraph.engine.memory.contents import Contents
from taskgraph.engine.segments import Segment
from taskgraph.errors import MemoryLimitError, UsageError
from taskgraph.graph.buffers import NEVER, Access, Storage
from taskgraph.graph.nodes import Send
from taskgraph.units import RESERVE, format_bytes

Obstacle = Delay | Failure | None

_SPILL_DOWN_TO = 0.65  # of the capacity; several buffers go at once, since choosing them takes a sort
_MOST_SPARE_BLOCKS = 256


class Residency:
    def __init__(
        self,
        devices: Sequence[Device],
        contents: Contents,
        hazards: Hazards,
        admission: Admission,
        spill: bool,
    ) -> None:
        self._devices, self._contents, self._hazards, self._admission = devices, contents, hazards, admission
        self.spill = spill
        self.forced = False
        """Nothing else can move, so the segment at hand need not wait its turn."""
        self.may_wait = True
        """Even so, memory that is on loan or that other scopes hold may yet come back."""
        self.borrower_waits = False

    def reuse(self, segment: Segment, id: int, access: Access, device: Device) -> bool:
        """Bring one buffer if it is new, memory is plentiful, and the pool has a block for it."""
        storage = access.storage
        if (
            segment.accesses is not None
            or self._contents.backups
            or storage.adopted
            or storage.last_node < id
        ):
            return False
        size = storage.padded
        if ("buffer", size) not in device.ledger.pool or not self._admission.has_plenty(device.ledger, size):
            return False
        if (block := self._block(device, size, not access.reads)) is None:
            return False
        segment.scope.started = True
        self._contents.hold(storage, device, block, id, access.replaces)
        return True

    def bring(self, segment: Segment, id: int, accesses: Sequence[Access], device: Device) -> Obstacle:
        contents, resident, ledger = self._contents, device.resident, device.ledger
        segment.next = id
        absent: dict[Storage, bool] = {}
        """Whether the node replaces all of each."""
        for access in accesses:
            if (storage := access.storage) not in resident:
                absent[storage] = access.replaces and storage not in absent
        need = 0
        for storage, replaced in list(absent.items()):
            is_plain = storage.last_node >= id and not (
                storage.adopted or contents.backups or len(self._devices) > 1
            )
            if not is_plain and (obstacle := self._prepare(segment, id, storage, replaced, device)):
                return obstacle
            if storage in resident:
                del absent[storage]
            else:
                need += storage.padded
        may_ask_again, for_upload = True, type(segment.node(id)) is Send
        can_wait = self.may_wait and not self.spill
        while absent:
            if obstacle := self._admission.may_take(segment, ledger, need, self.forced, can_wait):
                return obstacle
            if segment.accesses is not None and (
                obstacle := self._spill_for(segment, id, accesses, device, need)
            ):
                return obstacle
            if ledger.live + need > ledger.capacity:
                if not self.forced or device.is_busy or self._may_come_back(segment, device):
                    return Delay.SHORT
                # A lowered ceiling is a guess. Only the limit refuses a node without asking the device.
                if not may_ask_again or ledger.live + need > ledger.capacity + ledger.limit - ledger.ceiling:
                    return self._shortage(segment, id, device, need)
                ledger.trim(ledger.idle_bytes)
                may_ask_again, ledger.ceiling = False, ledger.limit
            ceiling = ledger.ceiling
            for storage in list(absent):
                if (block := self._block(device, storage.padded, for_upload)) is None:
                    if ledger.ceiling == ceiling:
                        return Delay.SHORT  # until the blocks in its way can be destroyed
                    break
                contents.hold(storage, device, block, id, absent.pop(storage))
                need -= block.size
        return None

    def _prepare(
        self, segment: Segment, id: int, storage: Storage, replaced: bool, device: Device
    ) -> Obstacle:
        """See to it that the buffer's content is on the host, if it has any."""
        contents = self._contents
        if storage.last_node < id and not (storage in contents.backups or contents.is_resident(storage)):
            error = UsageError(f"{storage} was freed by another thread while this node was being declared")
            return Failure.of(segment.node(id), segment.scope.owner, error)
        if storage.adopted:
            contents.adopt(storage)
        if replaced or storage in device.resident:
            return None
        backup = contents.backups.get(storage)
        if backup is not None and backup.batch is not None and backup.batch.lost:
            del contents.backups[storage]
            if not contents.is_resident(storage):
                contents.backups[storage] = backup
                return self._devices[backup.device].failure(segment, id)
            backup = None
        if backup is None and (holders := contents.holders(storage)):
            holder = min(holders, key=lambda holder: holder.lost is not None)
            if holder.lost is not None:
                return holder.failure(segment, id)
            if (backup := contents.save(storage, holder, "move", id)) is None:
                return host_is_full(segment, id, storage.nbytes)
        if backup is not None and backup.batch is not None and not backup.batch.finished:
            return park(segment, backup.batch, self._devices[backup.device])
        return None

    def _spill_for(
        self, segment: Segment, id: int, accesses: Sequence[Access], device: Device, need: int
    ) -> Obstacle:
        """A program that has to spill does so early, which leaves room for staging."""
        contents, ledger = self._contents, device.ledger
        early = self._admission.must_spill(segment.scope)
        if not self.spill or ledger.live + need <= ledger.capacity * (BUFFER_SHARE if early else 1):
            return None
        goal = ledger.capacity * (_SPILL_DOWN_TO if early else 1)
        staying = {access.storage for access in accesses} | contents.lent | contents.pinned
        movable = [
            s for s in device.resident if s not in staying and not (s.adopted and s.home == device.index)
        ]
        distances = {storage: self._distance(storage, device) for storage in movable}
        for storage in sorted(movable, key=distances.__getitem__, reverse=True):
            if ledger.live + need <= goal:
                break
            if not distances[storage][0] and len(contents.holders(storage)) == 1:
                backup = contents.backups.get(storage) or contents.save(storage, device, "spill", id)
                if backup is None:
                    fits = ledger.live + need <= ledger.capacity
                    return None if fits else host_is_full(segment, id, storage.nbytes)
                device.spilled_bytes += 0 if backup.spilled else storage.nbytes
                backup.spilled = True
            contents.remove(storage, device)
            ledger.note_spill(storage.padded)
        return None

    def _distance(self, storage: Storage, device: Device) -> tuple[bool, int, int]:
        """Sorts last what is needed latest. First of all comes whether its content no longer matters."""
        unused_for = -device.resident[storage].used
        for segment, id in self._hazards.upcoming(storage):
            accesses = [access for access in segment.node(id).accesses if access.storage is storage]
            return (
                all(access.replaces for access in accesses) and not (segment.failures or segment.relayed),
                id,
                unused_for,
            )
        return False, NEVER, unused_for

    def _block(self, device: Device, size: int, for_upload: bool) -> Block | None:
        """Any pooled block is right, but one that the open batches use keeps transfers from overlapping."""
        ledger, line = device.ledger, device.line
        if alike := ledger.pool.get(("buffer", size)):
            if for_upload:
                newest, last = False, alike[0].batch
                in_the_way = last is line.batch or (last is line.previous and last is not None)
            else:
                newest = not line.express and alike[-1].downloading is not line.batch
                in_the_way = not newest and alike[0].downloading is line.batch
            in_the_way = in_the_way or (line.express and alike[0].used > ledger.finished)
            if in_the_way and len(alike) <= min(2 * device.tuning.piece // size, _MOST_SPARE_BLOCKS):
                for_staging = max(device.tuning.ring - ledger.bytes["upload"] - ledger.bytes["download"], 0)
                if spare := ledger.allocate("buffer", size, optional=True, leaving=for_staging):
                    device.allocations += 1
                    return spare
            if alike:
                device.reuses += 1
                return ledger.reuse("buffer", size, newest)
        new = ledger.allocate("buffer", size)
        device.allocations += new is not None
        return new

    def _may_come_back(self, segment: Segment, device: Device) -> bool:
        if not self.borrower_waits and any(storage in device.resident for storage in self._contents.lent):
            return True
        owners = {scope.owner for scope in (segment.scope, *segment.scope.ancestors)}
        return self.may_wait and any(storage.owner not in owners for storage in device.resident)

    def _shortage(self, segment: Segment, id: int, device: Device, need: int) -> Failure:
        ledger = device.ledger
        largest = sorted(device.resident, key=lambda storage: storage.nbytes, reverse=True)
        holders = [str(storage) for storage in largest[:5]]
        holders += [f"{len(largest) - 5} more buffers"] * (len(largest) > 5)
        holders += [f"views kept by transfer functions ({format_bytes(ledger.borrowed)})"] * bool(
            ledger.borrowed
        )
        if ledger.ceiling < ledger.limit:
            bound = "the device has run out of memory"
        else:
            bound = (
                f"the limit is {format_bytes(ledger.limit)}, with {format_bytes(RESERVE)} kept for staging"
            )
        held_by = "; ".join(holders) or "nothing"
        mend = "Free buffers sooner, or use smaller ones" + ("" if self.spill else ", or allow spill=True")
        reason = f"needs {format_bytes(need)} more, and {bound}. Held by: {held_by}. {mend}"
        return Failure(MemoryLimitError, reason, segment.node(id), segment.scope.owner)


def park(segment: Segment, batch: Draft, device: Device) -> Delay:
    """Until the batch has finished."""
    batch.parked.append(segment)
    device.awaited = True
    segment.move("park")
    return Delay.PARKED


def host_is_full(segment: Segment, id: int, nbytes: int) -> Failure:
    reason = f"needs {format_bytes(nbytes)} moved off the device, and the host has run out of memory"
    return Failure(MemoryLimitError, reason, segment.node(id), segment.scope.owner)
