import random
import weakref
from itertools import product

import numpy as np
import pytest

from taskgraph.host import regions
from taskgraph.host.regions import HostOrder
from tests.host.random_arrays import addresses

READ = {"writes": False, "reads": True}
WRITE = {"writes": True, "reads": False}
UPDATE = {"writes": True, "reads": True}


def test_only_accesses_with_a_writer_conflict():
    order, a = HostOrder(), np.zeros(8)
    assert order.add("w", a, **WRITE) == ([], [])
    assert order.add("r1", a, **READ) == (["w"], ["w"])
    assert order.add("r2", a[2:], **READ) == (["w"], ["w"])
    assert order.add("head", a[:2], **WRITE) == (["w", "r1"], [])
    assert order.add("tail", a[7:], **UPDATE) in [(["w", "r1", "r2"], ["w"]), (["w", "r2", "r1"], ["w"])]
    assert order.add("empty", a[3:3], **UPDATE) == ([], [])
    assert len(order) == 6


def test_a_node_never_waits_for_itself():
    order, a = HostOrder(), np.zeros(8)
    for access in (READ, WRITE, UPDATE, READ):
        assert order.add("n", a, **access) == ([], [])
    order.remove("n")
    order.remove("n")
    assert order.add("next", a, **UPDATE) == ([], [])


def test_interleaved_views_do_not_conflict():
    image, line, records = np.zeros((8, 8, 3), "u1"), np.zeros(9), np.zeros(4, "u4,u2,f8")
    views = [image[:4, :4], image[:4, 4:], image[4:, :, 0], image[4:, :, 1:], line[::2], line[1::2]]
    order = HostOrder()
    for node, view in enumerate([*views, records[["f0", "f2"]], records[["f1"]]]):
        assert order.add(node, view, **UPDATE) == ([], [])


@pytest.mark.parametrize("view", [lambda a: a, lambda a: a.T[::-1], lambda a: a[1:7, 2:5]])
def test_a_covering_write_supersedes(view):
    order, a = HostOrder(), np.zeros((8, 8))
    order.add("reader", a[2:4, 2:4], **READ)
    order.add("writer", a[1:7, 2:5], **WRITE)
    order.add("cover", view(a), **WRITE)
    assert order.add("last", a, **UPDATE) == (["cover"], ["cover"])


def test_too_hard_counts_as_overlap(monkeypatch):
    monkeypatch.setattr(regions, "_MAX_WORK", 0)
    order, a = HostOrder(), np.zeros(60)
    order.add("even", a[::4], **WRITE)
    assert order.add("odd", a[1::6], **READ) == (["even"], ["even"])


def test_arrays_live_exactly_as_long_as_their_node():
    class Node:
        pass

    order, memory, node = HostOrder(), bytearray(8), Node()
    array = np.frombuffer(memory)
    order.add(node, array, **READ)
    order.add("other", np.frombuffer(memory), **READ)
    array_ref, node_ref = weakref.ref(array), weakref.ref(node)
    del array
    assert array_ref() is not None
    order.remove(node)
    del node
    assert array_ref() is None
    assert node_ref() is None


def random_view(rng, memory):
    if rng.random() < 0.3:
        shape = [rng.randint(1, 4) for _ in range(rng.randint(0, 3))]
        strides = [rng.randint(-20, 20) for _ in shape]
        return np.ndarray(shape, rng.choice(["u1", "u4"]), memory, rng.randint(200, 700), strides)
    padded = np.dtype({"names": ["a", "b"], "formats": ["u1", "u1"], "offsets": [0, 3]})
    array = memory.view(rng.choice(["u1", "u2", "u4", padded])).reshape(
        rng.choice([(-1,), (12, -1), (4, 6, -1)])
    )
    starts = [rng.randrange(n) for n in array.shape]
    view = array[tuple(slice(i, i + rng.choice([1, 2, 5, 99]), rng.choice([1, 1, 2, 3])) for i in starts)]
    return view.T[::-1] if rng.random() < 0.3 else view


@pytest.mark.parametrize("seed", range(12))
def test_agrees_with_sets_of_bytes(seed, monkeypatch):
    monkeypatch.setattr(regions, "_PAGE_KEYS", 1)
    rng, order, memory = random.Random(seed), HostOrder(), np.zeros(960, np.uint8)
    views = [(view, addresses(view)) for view in (random_view(rng, memory) for _ in range(100))]
    live = []  # (node, bytes, writes, the bytes that no later write has covered)
    for node in range(300):
        view, mine = rng.choice(views)
        access = rng.choice([READ, READ, WRITE, UPDATE])
        waits, sources = order.add(node, view, **access)
        conflicts = [e for e in live if e[1] & mine and (e[2] or access["writes"])]
        assert len(set(waits)) == len(waits)
        assert {e[0] for e in conflicts if e[3] & mine} <= set(waits) <= {e[0] for e in conflicts}
        writers = {e[0] for e in conflicts if e[2] and access["reads"]}
        assert {e[0] for e in conflicts if e[3] & mine} & writers <= set(sources) <= writers & set(waits)
        if access["writes"]:
            for entry in conflicts:
                entry[3].difference_update(mine)
        live.append((node, mine, access["writes"], set(mine)))
        if rng.random() < 0.7:
            order.remove(live.pop(rng.randrange(len(live)))[0])
    assert len(order) == len(live)
    for node, *_ in live:
        order.remove(node)
    assert not order._reads.grids
    assert not order._writes.grids


def rounds():
    a = np.zeros(16)
    return [(a, access) for _ in range(2000) for access in (WRITE, READ)]


def readers():
    a = np.zeros(4000)
    return [(a, WRITE), *[(a, READ)] * 4000, *[(a[i:], READ) for i in range(2000)]]


def chunks():
    return [(row, UPDATE) for row in np.zeros((5000, 5))]


def columns():
    return [(column, UPDATE) for column in np.zeros((7, 5000), "f4").T]


def tiles_with_halos():
    a, corners = np.zeros((402, 402), "f4"), list(product(range(1, 401, 8), repeat=2))
    halos = [(a[y - 1 : y + 9, x - 1 : x + 9], READ) for y, x in corners]
    return halos + [(a[y : y + 8, x : x + 8], WRITE) for y, x in corners]


def bricks():
    a = np.zeros((32, 32, 200), "u1")
    corners = product(range(0, 32, 8), range(0, 32, 8), range(0, 200, 2))
    return [(a[z : z + 8, y : y + 8, x : x + 2], UPDATE) for z, y, x in corners]


@pytest.mark.parametrize("workload", [rounds, readers, chunks, columns, tiles_with_halos, bricks])
def test_each_access_meets_only_a_few_others(workload, monkeypatch):
    overlaps, met = regions._Region.overlaps, 0

    def counted(*args):
        nonlocal met
        met += 1
        return overlaps(*args)

    monkeypatch.setattr(regions._Region, "overlaps", counted)
    order, accesses = HostOrder(), workload()
    for node, (view, access) in enumerate(accesses):
        assert len(order.add(node, view, **access)[0]) <= 9
    assert met < 25 * len(accesses)
