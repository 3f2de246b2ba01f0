"""How the two directions share what room the buffers leave."""

import numpy as np
import pytest

import taskgraph as tg
from examples.tiled_matmul import matmul_graph
from taskgraph.backends.simulated import SimulatedDevice
from taskgraph.engine.staging import RESERVE_BLOCK
from taskgraph.units import MiB
from tests.engine import programs
from tests.engine.simulated import Checked
from tests.engine.test_invariants import SEEDS

LIMIT, TILE = 64 * MiB, 4 * MiB


class Watched(Checked):
    """It lists the staging that each batch fills or drains."""

    def __init__(self, seed, limit):
        super().__init__(seed, limit, kernel_time=lambda node: 1e-3)
        self.used, device = [], self.devices[0]
        submit = device.submit

        def watch(batch):
            self.used += batch.staging
            submit(batch)

        device.submit = watch

    def stream_beside(self, resident_bytes, downloads=True):
        """Tiles go through a kernel, beside a buffer that stays. Returns the staging of a second round."""
        source = np.arange(12 * TILE // 4, dtype=np.uint32).reshape(12, -1)
        target = np.zeros_like(source)
        with self.scope.scope() as scope:
            scope.fill(stays := scope.buffer(resident_bytes // 4, np.uint32), 5)
            for _ in range(2):
                self.used.clear()
                for tile, result in zip(source, target, strict=True):
                    x = scope.upload(tile)
                    scope.compute(programs.mix(a=stays[:64], b=x, k=1), threads=x.size)
                    scope.copy_out(*((x, result) if downloads else (x[:1], result[:1])))
                    scope.free(x)
                scope.wait_sync()
        checked = slice(None if downloads else 1)
        np.testing.assert_array_equal(target[:, checked], source[:, checked] * 3 + 6)
        return {use: {block for block in self.used if block.use == use} for use in ("upload", "download")}


@pytest.mark.parametrize("seed", range(4))
def test_beside_large_buffers_each_direction_has_several_blocks(seed):
    for blocks in Watched(seed, LIMIT).stream_beside(41 * MiB).values():
        assert {block.size for block in blocks} == {LIMIT // 32}
        assert len(blocks) >= 3


@pytest.mark.parametrize(("resident", "downloads"), [(MiB, True), (41 * MiB, False)])
def test_with_room_or_only_uploads_the_blocks_stay_large(resident, downloads):
    blocks = Watched(0, LIMIT).stream_beside(resident, downloads)["upload"]
    assert {block.size for block in blocks} == {LIMIT // 16}


@pytest.fixture
def tiled_product(monkeypatch):
    """Gives the staging that a warm run downloads through. Its uploads begin long before those."""
    batches, submit = [], SimulatedDevice.submit

    def watch(device, batch):
        batches.append((batch.traced, list(batch.staging)))
        submit(device, batch)

    def run(side, limit, kernel_seconds):
        a, b, c = (np.zeros((side, side), np.float32) for _ in range(3))  # never touched
        plan = matmul_graph(a, b, c, side // 8).compile(memory_limit=limit)
        plan.estimate(tg.Profile(upload_rate=50e9, download_rate=45e9), {"matmul": kernel_seconds})
        return {block for is_warm, used in batches for block in used if is_warm and block.use == "download"}

    monkeypatch.setattr(SimulatedDevice, "submit", watch)
    return run


def test_uploads_leave_room_for_later_downloads(tiled_product):
    assert len(tiled_product(8192, 192 * MiB, 7e-5)) >= 3


def test_a_long_download_does_not_go_through_the_reserve(tiled_product):
    assert min(block.size for block in tiled_product(4096, 48 * MiB, 4e-5)) > RESERVE_BLOCK


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 5])
def test_random_programs_with_long_transfers_are_right(seed, monkeypatch):
    monkeypatch.setattr(programs, "ROW", 32 * programs.ROW)
    program, host = programs.random_program(seed, calls=40, failures=bool(seed % 2)), programs.new_host()
    simulation = Checked(seed, (32 + seed % 3 * 8) * MiB)
    with simulation.scope.scope() as scope:
        events, _ = programs.declare(program, scope, host, simulation.now_and_then)
        programs.assert_matches(program, events, host)
    simulation.assert_at_rest()
