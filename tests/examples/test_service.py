"""The service on loopback, with a real HTTP client. Most tests hold its scheduler too, to stall its work."""

import json
import signal
import subprocess
import sys
import weakref
from contextlib import asynccontextmanager, contextmanager

import anyio
import httpx
import numpy as np
import pytest
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

import taskgraph as tg
from benchmarks import http_soak
from examples import service
from examples.service_search import LARGEST_K, MOST_QUERIES, WIDTH, Index, load_table
from tests.api.support import PATIENCE, plain_device

pytestmark = pytest.mark.anyio

ROWS, SHARDS = 5000, 5
VECTOR = [1, -2, 0, 3] * (WIDTH // 4)


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"  # uvicorn has no other


@pytest.fixture(scope="module")
def small_gpu():
    with tg.Scheduler(memory_limit="1MiB") as gpu:
        yield gpu


def top(table, queries, k):
    vectors = [table[query] if isinstance(query, int) else query for query in queries]
    scores = np.array(vectors, np.float64) @ table.T
    ids = np.argsort(-scores, kind="stable")[:, :k]
    return ids.tolist(), np.take_along_axis(scores, ids, axis=1).tolist()


async def until(condition):
    with anyio.fail_after(PATIENCE):
        while not condition():
            await anyio.sleep(0.005)


class Served:
    def __init__(self, running, client):
        self.service, self.gpu, self.client = running, running.gpu, client

    async def post(self, route, body, **options):
        return await self.client.post(route, json=body, params={"deadline": 60} | options)

    async def check(self, query=VECTOR, k=10, version=1):
        [ids], [scores] = top(load_table(version, ROWS), [query], k)
        reply = await self.post("/search", query, k=k)
        assert reply.json() == {"version": version, "ids": ids, "scores": scores}

    async def metric(self, name, **labels):
        families = text_string_to_metric_families((await self.client.get("/metrics")).text)
        samples = (sample for family in families for sample in family.samples)
        return sum(each.value for each in samples if (each.name, each.labels) == (name, labels))

    async def until_counted(self, route, outcome):
        with anyio.fail_after(PATIENCE):
            while not await self.metric("requests_total", route=route, outcome=outcome):
                await anyio.sleep(0.005)

    def buffers(self):
        return [buffer.name for buffer in self.gpu.memory()]

    async def until_searching(self, requests=1):
        await until(lambda: len(self.buffers()) == SHARDS + 2 * requests)

    @contextmanager
    def stalled(self):
        """Meanwhile, searches of the present index stop short of its last shard."""
        index, gate = self.service.index, self.gpu.event()
        last = max(index.shards)
        self.gpu.copy_in(index.shards[last], index.table[last:], after=gate)
        try:
            yield
        finally:
            gate.set()


@asynccontextmanager
async def serving(gpu):
    running = service.Service(gpu, ROWS)
    server = uvicorn.Server(uvicorn.Config(running.app, log_config=None))
    with service.listen(0) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with anyio.create_task_group() as group:
            group.start_soon(server.serve, [listener])
            async with httpx.AsyncClient(base_url=address, timeout=PATIENCE, trust_env=False) as client:
                yield Served(running, client)
            server.should_exit = True


@pytest.fixture
async def served(small_gpu, caplog):
    """Whatever a test does, it must leave only the index, and nothing in the log."""
    async with serving(small_gpu) as served:
        yield served
        await until(lambda: served.buffers() == [f"index {served.service.index.version}"] * SHARDS)
        await until(lambda: not small_gpu.stats().pending_nodes)
    await served.service.index.free()
    assert not caplog.get_records("call")


@pytest.mark.parametrize("rows", [LARGEST_K, 257, 1024, 1025, 3000])
def test_ties_go_to_the_lowest_id_across_blocks_and_shards(small_gpu, rows):
    table = load_table(0, 7)[np.random.default_rng(rows).integers(7, size=rows)]
    table[-1] = 9
    index, queries = Index(small_gpu, 0, table), [VECTOR, [0] * WIDTH, [-1] * WIDTH, rows - 1]
    for k in (1, 7, LARGEST_K):
        with small_gpu.scope() as scope:
            hits = index.search(scope, queries, k).result()
        assert (hits["id"].tolist(), hits["score"].tolist()) == top(table, queries, k)
    index.free().result()


async def test_concurrent_requests_get_their_own_answers_from_an_index_over_the_limit(served):
    restored = served.gpu.stats().restored_bytes
    async with anyio.create_task_group() as group:
        for k in range(1, LARGEST_K + 1, 7):
            group.start_soon(served.check, np.random.default_rng(k).integers(-9, 9, WIDTH).tolist(), k)
            group.start_soon(served.check, ROWS - k, k)
    stats = served.gpu.stats()
    assert stats.restored_bytes > restored
    assert stats.peak_device_bytes <= served.gpu.memory_limit < served.service.index.table.nbytes


async def test_a_vector_of_fractions(served):
    vector = np.random.default_rng(0).standard_normal(WIDTH).tolist()
    [ids], [scores] = top(load_table(1, ROWS), [vector], 10)
    reply = (await served.post("/search", vector)).json()
    assert reply["ids"] == ids and reply["scores"] == pytest.approx(scores, rel=1e-5)


async def test_the_largest_bulk_request_fits_the_least_limit(served):
    queries = [VECTOR, *range(MOST_QUERIES - 1)]
    ids, scores = top(load_table(1, ROWS), queries, LARGEST_K)
    async with anyio.create_task_group() as group:
        group.start_soon(served.check)
        reply = await served.post("/bulk", queries, k=LARGEST_K)
    assert reply.json() == {"version": 1, "ids": ids, "scores": scores}


async def test_bulk_work_has_the_lower_priority(served, monkeypatch):
    priorities, scope = {}, tg.Scheduler.scope

    def recording(gpu, *, priority, name):
        priorities[name] = priority
        return scope(gpu, priority=priority, name=name)

    monkeypatch.setattr(tg.Scheduler, "scope", recording)
    await served.post("/search", 1)
    await served.post("/bulk", [1])
    assert priorities["/bulk"] < priorities["/search"]


async def test_an_unknown_id_fails_only_its_own_request(served):
    async def refused(route, body):
        reply = await served.post(route, body)
        assert (reply.status_code, reply.json()) == (404, {"error": f"ids go from 0 to {ROWS - 1}"})

    async with anyio.create_task_group() as group:
        for row, unknown in enumerate([-1, ROWS, 10**30]):
            group.start_soon(refused, "/search", unknown)
            group.start_soon(served.check, row)
            group.start_soon(refused, "/bulk", [row, unknown])
    await served.check(0)


async def test_a_request_keeps_its_index_through_a_swap(served):
    async def swap():
        assert (await served.client.post("/swap")).json() == {"version": 2}

    old_table = weakref.ref(served.service.index.table)
    async with anyio.create_task_group() as group:
        with served.stalled():
            group.start_soon(lambda: served.check(7, version=1))
            await served.until_searching()
            group.start_soon(swap)
            await until(lambda: served.service.index.version == 2)
            await served.check(7, version=2)
            assert (await served.client.post("/swap")).status_code == 429  # the first is not over
    await until(lambda: old_table() is None)


@pytest.mark.parametrize(("route", "body"), [("/search", VECTOR), ("/bulk", [1, VECTOR])])
async def test_a_missed_deadline_ends_only_that_request(served, route, body):
    async with anyio.create_task_group() as group:
        with served.stalled():
            group.start_soon(served.check)
            await served.until_searching()
            assert (await served.post(route, body, deadline=0.05)).status_code == 504
            await served.until_searching()


@pytest.mark.parametrize(("route", "body"), [("/search", VECTOR), ("/bulk", [1, VECTOR])])
async def test_hanging_up_drops_the_work(served, route, body):
    cancelled = served.gpu.stats().cancelled_nodes
    with served.stalled():
        async with anyio.create_task_group() as group:
            group.start_soon(served.post, route, body)
            await served.until_searching()
            group.cancel_scope.cancel()
        await served.until_counted(route, "abandoned")
        await served.until_searching(0)
        assert served.gpu.stats().cancelled_nodes > cancelled
    await served.check()


async def test_hanging_up_in_the_middle_of_the_body(served):
    async def half_a_body():
        yield b"[1, 2,"
        sending.cancel()
        await anyio.sleep_forever()

    with anyio.CancelScope() as sending:
        await served.client.post("/search", content=half_a_body())
    await served.until_counted("/search", "abandoned")


async def test_a_full_route_turns_requests_away_and_leaves_the_others_open(served, monkeypatch):
    monkeypatch.setitem(service.MOST_AT_ONCE, "/search", 2)
    async with anyio.create_task_group() as group:
        with served.stalled():
            group.start_soon(served.check)
            group.start_soon(served.check)
            await served.until_searching(2)
            assert (await served.post("/search", 1)).status_code == 429
            assert (await served.client.get("/health")).json() == {"version": 1}
    await served.check()


async def test_bad_requests_are_refused(served):
    async def expect(status, words, target, content):
        reply = await served.client.post(target, content=content)
        assert reply.status_code == status and words in reply.json()["error"], (target, content)

    for body in (b"", b"\xff", b"[1,", b"[" * 4000):
        await expect(400, "JSON", "/search", body)
    for query in ({}, "1", 1.5, True, None, [], [*VECTOR, 1]):
        await expect(400, "a query is", "/search", json.dumps(query))
        await expect(400, "a query is", "/bulk", json.dumps([1, query]))
    for number in (np.nan, np.inf, 1e30, 10**400, "1", True, [1]):
        await expect(400, "only numbers", "/search", json.dumps([number, *VECTOR[1:]]))
    for queries in (1, [], [1] * (MOST_QUERIES + 1)):
        await expect(400, "queries", "/bulk", json.dumps(queries))
    for option in ("k=0", f"k={LARGEST_K + 1}", "k=1.5", "k=", "deadline=0", "deadline=nan", "deadline=61"):
        await expect(400, option.split("=")[0] + " is", f"/search?{option}", "1")
    for route in ("/search", "/bulk"):
        await expect(413, "longer", route, b" " * (1 << 20) + b"[1]")
    await served.check()


async def test_metrics_count_requests_and_show_the_scheduler(served):
    await served.check()
    await served.check()
    await served.post("/search", -1)
    await served.post("/bulk", [1])
    await until(lambda: not served.gpu.stats().pending_nodes)
    stats, metric = served.gpu.stats(), served.metric
    assert await metric("requests_total", route="/search", outcome="answered") == 2
    assert await metric("requests_total", route="/search", outcome="refused") == 1
    assert await metric("requests_total", route="/bulk", outcome="answered") == 1
    assert await metric("request_seconds_bucket", route="/search", le="+Inf") == 3
    assert await metric("taskgraph_kernels_total") == stats.kernels_executed
    assert await metric("taskgraph_failed_nodes_total") == stats.failed_nodes > 0
    assert await metric("taskgraph_peak_device_bytes") == stats.peak_device_bytes
    assert await metric("taskgraph_live_buffers") == SHARDS


async def test_a_device_that_does_not_answer_is_unhealthy(served, monkeypatch):
    never = served.gpu.event()
    monkeypatch.setattr(tg.Scheduler, "ping", lambda gpu: never)
    monkeypatch.setattr(service, "HEALTH_TIMEOUT", 0.01)
    reply = await served.client.get("/health")
    never.set()
    assert reply.status_code == 503


async def test_a_lost_device_is_unhealthy():
    device = plain_device()
    async with tg.Scheduler(device, memory_limit="1MiB") as gpu, serving(gpu) as served:
        assert (await served.client.get("/health")).status_code == 200
        device.destroy()
        for method, route in ("GET", "/health"), ("POST", "/search"), ("POST", "/swap"), ("GET", "/health"):
            reply = await served.client.request(method, route, json=1)
            assert (reply.status_code, reply.json()) == (503, {"error": "the device is lost"})
        assert await served.metric("requests_total", route="/health", outcome="failed") == 2


def test_by_default_the_index_is_larger_than_the_limit():
    command = [sys.executable, service.__file__, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            greeting = server.stdout.readline()
            assert greeting.startswith("serving http://127.0.0.1:")
            with httpx.Client(base_url=greeting.split()[1], timeout=PATIENCE, trust_env=False) as client:
                reply, metrics = (
                    client.post("/search?deadline=60", json=7).json(),
                    client.get("/metrics").text,
                )
            server.send_signal(signal.SIGINT)
            assert server.wait(PATIENCE) == 0
        finally:
            server.kill()
    assert ([reply["ids"]], [reply["scores"]]) == top(load_table(1, 400_000), [7], 10)
    values = {family.name: family.samples[0].value for family in text_string_to_metric_families(metrics)}
    assert values["taskgraph_restored_bytes"] > 0 and values["taskgraph_peak_device_bytes"] <= 64 << 20


def test_a_short_soak():
    http_soak.run(300, rounds=2)
