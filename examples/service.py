"""A search service: all requests share one scheduler, and an index that is larger than its memory limit.

    python examples/service.py --port 8000
    curl 'http://127.0.0.1:8000/search?k=3&deadline=0.5' --data 7    # the rows most like row 7
    curl 'http://127.0.0.1:8000/bulk?k=3' --data '[7, 8, 9]'         # gives way to /search
    curl -X POST http://127.0.0.1:8000/swap                          # the next version of the index
    curl http://127.0.0.1:8000/health
    curl http://127.0.0.1:8000/metrics

A query is a row's id, or a list of 64 numbers. The reply has the `ids` and `scores` of the k rows with
the highest dot product, and the `version` of the index that answered. Each request has a scope of its
own, so a missed deadline, a hang-up or an unknown id drops only that request's work.

This file is the HTTP. service_search.py searches, service_input.py checks, and service_metrics.py counts.
"""

import argparse
import logging
import socket
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import anyio

import taskgraph as tg

try:
    import uvicorn
    from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
    from starlette.applications import Starlette
    from starlette.exceptions import HTTPException
    from starlette.requests import ClientDisconnect, Request
    from starlette.responses import JSONResponse, Response
    from starlette.routing import Route

    if __package__:
        from .service_input import read_deadline, read_k, read_queries, read_query
        from .service_metrics import Metrics
        from .service_search import LARGEST_K, Hits, Index, Query, UnknownRow, load_table
    else:
        sys.path.append(str(Path(__file__).parent))  # runpy and `python -P` leave it out
        from service_input import read_deadline, read_k, read_queries, read_query
        from service_metrics import Metrics
        from service_search import LARGEST_K, Hits, Index, Query, UnknownRow, load_table
except ImportError as missing:
    sys.exit(f'error: {missing}. In the checkout, run: pip install ".[examples]"')

Reply = dict[str, Any]

INTERACTIVE, BULK = 0, -1
MOST_AT_ONCE = {"/search": 256, "/bulk": 16, "/swap": 1, "/health": 16}
"""Requests past these get 429. The memory limit covers only the device, and these bound the host."""
HEALTH_TIMEOUT = 5

log = logging.getLogger("service")


class Service:
    def __init__(self, gpu: tg.Scheduler, rows: int) -> None:
        self.gpu, self.index, self._metrics = gpu, Index(gpu, 1, load_table(1, rows)), Metrics(gpu)
        with gpu.scope() as scope:  # compiles the kernel, so that the first request does not wait for that
            self.index.search(scope, [0], 1)
        self.app = Starlette(
            routes=[
                self._route("POST", "/search", self.search),
                self._route("POST", "/bulk", self.bulk),
                self._route("POST", "/swap", self.swap),
                self._route("GET", "/health", self.health),
                Route("/metrics", self.metrics),
            ]
        )

    async def search(self, request: Request) -> Reply:
        with anyio.fail_after(read_deadline(request, default=5)):
            version, [hits] = await self._search(request, [await read_query(request)], INTERACTIVE)
        return {"version": version, "ids": hits["id"].tolist(), "scores": hits["score"].tolist()}

    async def bulk(self, request: Request) -> Reply:
        with anyio.fail_after(read_deadline(request, default=60)):
            version, hits = await self._search(request, await read_queries(request), BULK)
        return {"version": version, "ids": hits["id"].tolist(), "scores": hits["score"].tolist()}

    async def swap(self, request: Request) -> Reply:
        old, version = self.index, self.index.version + 1
        new = Index(self.gpu, version, await anyio.to_thread.run_sync(load_table, version, len(old.table)))
        await new.loaded  # the old one serves meanwhile, and stays if this fails
        self.index = new
        await old.free()  # holds off the next swap, so there are never three
        return {"version": version}

    async def health(self, request: Request) -> Reply:
        with anyio.move_on_after(HEALTH_TIMEOUT):
            await self.gpu.ping()
            return {"version": self.index.version}
        raise HTTPException(503, "the device does not answer")

    async def metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _search(self, request: Request, queries: list[Query], priority: int) -> tuple[int, Hits]:
        k = read_k(request)
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(raise_on_hang_up, request)
                async with self.gpu.scope(priority=priority, name=request.scope["path"]) as scope:
                    index = self.index  # no `await` between this and `search`, so no swap either
                    hits = await index.search(scope, queries, k)
                group.cancel_scope.cancel()
        except ExceptionGroup as errors:
            first = errors.exceptions[0]
            raise first from first.__cause__
        return index.version, hits

    def _route(self, method: str, path: str, handler: Callable[[Request], Awaitable[Reply]]) -> Route:
        """Bounds the handler's requests, turns its errors into replies, and counts them."""
        running = 0

        async def endpoint(request: Request) -> Response:
            nonlocal running
            running += 1
            began = time.perf_counter()
            try:
                if running > MOST_AT_ONCE[path]:
                    raise HTTPException(429, "too many of these requests at once; try again")
                status, reply = 200, await handler(request)
            except Exception as error:
                status, message = explain(error)
                reply = {"error": message}
            finally:
                running -= 1
            self._metrics.record(path, status, time.perf_counter() - began)
            return JSONResponse(reply, status)

        return Route(path, endpoint, methods=[method])


async def raise_on_hang_up(request: Request) -> None:
    """Starlette does not cancel a handler whose client has gone."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    raise ClientDisconnect


def explain(error: Exception) -> tuple[int, str]:
    match error:
        case HTTPException():
            return error.status_code, error.detail
        case tg.NodeError(__cause__=UnknownRow() as unknown):
            return 404, str(unknown)
        case ClientDisconnect():
            return 499, "the client hung up"
        case TimeoutError():
            return 504, "the deadline has passed"
        case tg.DeviceLostError():
            return 503, "the device is lost"
    log.error("a request failed", exc_info=error)  # the details are not for clients
    return 503, "the request could not be run"


def listen(port: int) -> socket.socket:
    listener = socket.create_server(("127.0.0.1", port))
    # asyncio does this only for sockets of its own. Without it, a reply can lag by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve top-k search on this machine's loopback.")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    parser.add_argument("--memory-limit", default="64MiB", help="on the device (default: %(default)s)")
    parser.add_argument("--rows", type=int, default=400_000, help="of 256 bytes each (default: %(default)s)")
    options = parser.parse_args()
    if options.rows < LARGEST_K:
        parser.error(f"--rows is at least {LARGEST_K}")
    try:
        with listen(options.port) as listener, tg.Scheduler(memory_limit=options.memory_limit) as gpu:
            app = Service(gpu, options.rows).app
            print(f"serving http://127.0.0.1:{listener.getsockname()[1]} from {gpu.devices[0]}", flush=True)
            uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
    except (tg.TaskGraphError, OSError, OverflowError, MemoryError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("stopped")


if __name__ == "__main__":
    main()
