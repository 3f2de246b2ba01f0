"""The search service over HTTP, with hang-ups, short deadlines, bad requests, bulk work and swaps.

    python -m benchmarks.http_soak [REQUESTS] [--seconds SECONDS] [--seed SEED]

The server is examples/service.py as a user starts it. The clients are bare asyncio, in processes of their
own, so that the server sets the pace. What each client sends follows from its seed.
"""

import argparse
import asyncio
import json
import math
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from examples.service_search import LARGEST_K, WIDTH, Query, Table, load_table

REQUESTS, REQUESTS_ON_SOFTWARE = 100_000, 3_000
ROUNDS = 10
"""After each, the clients pause and the server's memory is read."""
LIMIT, ROWS = 1 << 20, 4200
"""Only just over the limit, since restoring shards is most of what a request costs."""
PROCESSES = 2 if (os.cpu_count() or 1) >= 8 else 1
CLIENTS = 16
"""No more than /bulk admits, so that no request has a reason to be turned away."""
PATIENCE = 90
MiB = 1 << 20

MIX = {"vector": 70, "id": 10, "bulk": 2, "hang-up": 6, "short deadline": 6, "bad": 6}
SWAP_CHANCE = 0.04
"""For each request of the first client, which alone swaps."""
BAD = [
    ("/search", b"[1, 2", 400),
    ("/search", json.dumps([float("nan")] * WIDTH).encode(), 400),
    ("/search", b" " * 10_000 + b"1", 413),
    ("/search?k=0", b"1", 400),
    ("/search", b"-1", 404),
    ("/search", b"%d" % ROWS, 404),
    ("/bulk", b"[1, %d, 2]" % ROWS, 404),
]


@dataclass
class Tally:
    outcomes: Counter[str] = field(default_factory=Counter)
    seconds: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    wrong: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    """Those that did not end as their own content or deadline called for."""

    def add(self, other: "Tally") -> None:
        self.outcomes += other.outcomes
        self.wrong += other.wrong
        self.failed += other.failed
        for kind, seconds in other.seconds.items():
            self.seconds[kind] += seconds


@lru_cache(8)
def table_of(version: int) -> Table:
    return load_table(version, ROWS)


def expected(version: int, query: Query, k: int) -> tuple[list[int], list[float]]:
    """All numbers are small and whole, so the scores are exact in any order of summing."""
    table = table_of(version)
    vector = table[query] if isinstance(query, int) else np.array(query, np.float32)
    scores = np.einsum("ij,j", table, vector)  # `@` would start BLAS threads in each process
    near = np.flatnonzero(scores >= np.partition(scores, -k)[-k])
    ids = near[np.argsort(-scores[near], kind="stable")[:k]]
    return ids.tolist(), scores[ids].tolist()


class Client:
    """One connection, kept alive until it hangs up."""

    def __init__(self, port: int, number: int, seed: str, tally: Tally) -> None:
        self._port, self._swaps, self._tally = port, number == 0, tally
        self._random = random.Random(f"{seed} {number}")
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._version = 0

    async def run(self, requests: int) -> None:
        for count in range(requests):
            [kind] = self._random.choices(list(MIX), list(MIX.values()))
            if self._swaps and (count == 0 or self._random.random() < SWAP_CHANCE):
                kind = "swap"
            try:
                async with asyncio.timeout(PATIENCE):
                    outcome = await self._request(kind)
            except (OSError, EOFError, AssertionError) as error:
                outcome = "failed"
                self._tally.failed.append(f"{kind}: {error!r}")
                self._hang_up()
            self._tally.outcomes[outcome] += 1
        self._hang_up()

    async def _request(self, kind: str) -> str:
        draw = self._random
        if kind == "swap":
            await self._send("/swap", b"")
            self._version = (await self._receive(200))["version"]
            return "swapped"
        if kind == "bad":
            target, body, status = draw.choice(BAD)
            await self._send(target, body)
            await self._receive(status)
            return "refused"

        is_bulk = kind == "bulk" or (kind in ("hang-up", "short deadline") and draw.random() < 0.2)
        queries = [self._query(kind) for _ in range(draw.randint(2, 32) if is_bulk else 1)]
        k = draw.choice([1, 5, 10, 10, 10, LARGEST_K])
        deadline = 10 ** draw.uniform(-4, -1.3) if kind == "short deadline" else 60
        target = f"{'/bulk' if is_bulk else '/search'}?k={k}&deadline={deadline:f}"
        body = json.dumps(queries if is_bulk else queries[0]).encode()
        began = time.perf_counter()
        if kind == "hang-up":
            await self._send(target, body, withheld=draw.choice([0, 0, 0, 1]))
            await asyncio.sleep(draw.uniform(0, 0.01))
            self._hang_up()
            return "hung up"
        await self._send(target, body)
        reply = await self._receive(200, *[504] * (kind == "short deadline"))
        if "error" in reply:
            return "late"
        self._tally.seconds[kind].append(time.perf_counter() - began)
        version = reply["version"]
        got = list(zip(*(reply[key] if is_bulk else [reply[key]] for key in ("ids", "scores")), strict=True))
        if version < self._version or got != [expected(version, query, k) for query in queries]:
            self._tally.wrong.append(f"{target} {body!r} after version {self._version}: {reply}")
        self._version = version
        return "answered"

    def _query(self, kind: str) -> Query:
        if kind == "id" or (kind != "vector" and self._random.random() < 0.3):
            return self._random.randrange(ROWS)
        used = self._random.choice([2, WIDTH, WIDTH, WIDTH])  # with 2, most of the best scores are tied
        return self._random.choices(range(-3, 4), k=used) + [0] * (WIDTH - used)

    async def _send(self, target: str, body: bytes, withheld: int = 0) -> None:
        self._streams = self._streams or await asyncio.open_connection("127.0.0.1", self._port)
        head = f"POST {target} HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-length: {len(body)}\r\n\r\n"
        self._streams[1].write(head.encode() + body[: len(body) - withheld])

    async def _receive(self, *statuses: int) -> dict[str, Any]:
        reader = self._streams[0]
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        body = await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        if (status := int(head.split()[1])) not in statuses:
            raise AssertionError(f"{status} {body.decode()}")
        return json.loads(body)

    def _hang_up(self) -> None:
        if self._streams:
            self._streams[1].close()
        self._streams = None


def run_clients(port: int, seed: str, shares: dict[int, int]) -> Tally:
    async def together() -> None:
        await asyncio.gather(*(Client(port, number, seed, tally).run(n) for number, n in shares.items()))

    tally = Tally()
    asyncio.run(together())
    return tally


@contextmanager
def serving() -> Iterator[int]:
    """Gives the port. The server must stop cleanly, and have logged no traceback."""
    script = Path(__file__).parents[1] / "examples" / "service.py"
    command = [sys.executable, script, "--port=0", f"--memory-limit={LIMIT}B", f"--rows={ROWS}"]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as server,
    ):
        try:
            greeting = server.stdout.readline()
            assert greeting, "the server did not start"
            yield int(greeting.split()[1].rpartition(":")[2])
            server.send_signal(signal.SIGINT)
            server.wait(PATIENCE)
        finally:
            server.kill()
            log.seek(0)
            print((logged := log.read())[:4000], end="")
    assert server.returncode == 0 and "Traceback" not in logged


def metrics_at_rest(port: int) -> dict[str, float]:
    """What a hang-up left on the device takes a moment to end. What is left after 5 s is a leak."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(100):
        time.sleep(0.05)
        with direct.open(f"http://127.0.0.1:{port}/metrics", timeout=PATIENCE) as reply:
            families = text_string_to_metric_families(reply.read().decode())
        metrics: dict[str, float] = defaultdict(float)
        for sample in (sample for family in families for sample in family.samples):
            metrics[sample.labels["outcome"] if sample.name == "requests_total" else sample.name] += (
                sample.value
            )
        if not metrics["taskgraph_pending_nodes"]:
            break
    return metrics


def soak(
    requests: int, rounds: int, seconds: float, seed: int
) -> tuple[Tally, list[dict[str, float]], float]:
    """What the clients saw, the server's metrics before and after each round, and the time under load."""
    tally, took = Tally(), 0.0
    with serving() as port, ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(table_of, range(PROCESSES)))  # starts them outside the timing
        samples = [metrics_at_rest(port)]
        for round_ in range(rounds):
            mine = range(round_, requests, rounds)
            shares = [
                {n: len(mine[n::CLIENTS]) for n in range(p, CLIENTS, PROCESSES)} for p in range(PROCESSES)
            ]
            began = time.perf_counter()
            for part in [pool.submit(run_clients, port, f"{seed} {round_}", share) for share in shares]:
                tally.add(part.result())
            took += time.perf_counter() - began
            samples.append(metrics_at_rest(port))
            if took * (round_ + 2) / (round_ + 1) > seconds:
                break
    return tally, samples, took


def run(requests: int | None = None, rounds: int = ROUNDS, seconds: float = math.inf, seed: int = 0) -> None:
    # Here, since importing it opens the adapters, which the clients' processes have no use for.
    from benchmarks.harness import SOFTWARE, at_most, at_most_on_gpu, show

    requests = requests or (REQUESTS_ON_SOFTWARE if SOFTWARE else REQUESTS)
    tally, samples, took = soak(requests, rounds, seconds, seed)
    first, *rested = samples
    last, sent = rested[-1], tally.outcomes.total()

    def after_each(name: str, unit: int = 1, digits: int = 0) -> str:
        return " ".join(f"{sample[name] / unit:.{digits}f}" for sample in rested)

    show("the index and the memory limit, MiB", f"{table_of(1).nbytes / MiB:.2f} and {LIMIT / MiB:g}")
    show(f"requests, from {CLIENTS} clients", f"{sent:,} of {requests:,}, at {sent / took:,.0f} a second")
    show("how they ended", ", ".join(f"{count:,} {name}" for name, count in tally.outcomes.most_common()))
    for kind in filter(tally.seconds.get, ("vector", "id", "bulk")):
        median, slow = np.percentile(tally.seconds[kind], [50, 99]) * 1e3
        show(f"latency, {kind}", f"median {median:.1f} ms, 99th percentile {slow:.1f} ms")
    cpu = last["process_cpu_seconds_total"] - first["process_cpu_seconds_total"]
    show("the server's CPU time for each request", f"{cpu / sent * 1e3:.2f} ms")
    show("hang-ups that cut a request short", f"{last['abandoned']:,.0f}")
    for nodes in ("cancelled", "failed"):
        show(f"nodes {nodes}", f"{last[f'taskgraph_{nodes}_nodes_total']:,.0f}")
    show("restored to the device, MiB", f"{last['taskgraph_restored_bytes_total'] / MiB:,.0f}")
    show("the server after each round, MiB", after_each("process_resident_memory_bytes", MiB, 1))
    show("  on the device, KiB", after_each("taskgraph_device_bytes", 1 << 10))
    show("  live buffers", after_each("taskgraph_live_buffers"))
    show("  pending nodes", after_each("taskgraph_pending_nodes"))
    growth = last["process_resident_memory_bytes"] - rested[len(rested) // 5]["process_resident_memory_bytes"]
    at_most_on_gpu(f"growth after round {len(rested) // 5 + 1}, MiB", growth / MiB, 5)
    at_most("the device's peak over the limit", last["taskgraph_peak_device_bytes"] / LIMIT, 1)
    at_most("wrong answers", len(tally.wrong), 0)
    at_most("requests that failed through no fault of their own", len(tally.failed), 0)

    assert not tally.wrong, tally.wrong[:3]
    assert not tally.failed, tally.failed[:10]
    assert not last["failed"] and not last["busy"], "a request failed after its client had hung up"
    assert last["taskgraph_peak_device_bytes"] <= LIMIT and last["taskgraph_restored_bytes_total"]
    assert last["taskgraph_live_buffers"] == first["taskgraph_live_buffers"]
    assert not last["taskgraph_pending_nodes"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.http_soak", description=__doc__.splitlines()[0]
    )
    parser.add_argument("requests", nargs="?", type=int, help=f"by default {REQUESTS:,} on a card")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no round that would pass this")
    parser.add_argument("--seed", type=int, default=0)
    run(**vars(parser.parse_args()))
