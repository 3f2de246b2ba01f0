"""Reads what a client sent, and refuses what is wrong with it."""

import json
from contextlib import suppress
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request

if __package__:
    from .service_search import LARGEST_K, MOST_QUERIES, WIDTH, Query
else:
    from service_search import LARGEST_K, MOST_QUERIES, WIDTH, Query

LONGEST_DEADLINE = 60
LARGEST_NUMBER = 1e15
"""So that no score overflows float32."""
BYTES_A_QUERY = 64 * WIDTH


def read_k(request: Request) -> int:
    with suppress(ValueError):
        if 1 <= (k := int(request.query_params.get("k", 10))) <= LARGEST_K:
            return k
    raise HTTPException(400, f"k is a whole number from 1 to {LARGEST_K}")


def read_deadline(request: Request, default: float) -> float:
    with suppress(ValueError):
        if 0 < (deadline := float(request.query_params.get("deadline", default))) <= LONGEST_DEADLINE:
            return deadline
    raise HTTPException(400, f"deadline is above 0 and up to {LONGEST_DEADLINE} seconds")


async def read_query(request: Request) -> Query:
    return _checked(await _read_json(request, BYTES_A_QUERY))


async def read_queries(request: Request) -> list[Query]:
    queries = await _read_json(request, MOST_QUERIES * BYTES_A_QUERY)
    if not (isinstance(queries, list) and 1 <= len(queries) <= MOST_QUERIES):
        raise HTTPException(400, f"the body is a list of 1 to {MOST_QUERIES} queries")
    return [_checked(query) for query in queries]


async def _read_json(request: Request, most_bytes: int) -> Any:
    body = bytearray()
    async for piece in request.stream():  # not `request.json()`, which takes a body of any size
        body += piece
        if len(body) > most_bytes:
            raise HTTPException(413, f"the body is longer than {most_bytes} bytes")
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        raise HTTPException(400, "the body is not valid JSON") from None


def _checked(query: Any) -> Query:
    if type(query) is int:  # `isinstance` would let `true` in
        return query
    if not (isinstance(query, list) and len(query) == WIDTH):
        raise HTTPException(400, f"a query is a row's id, or a list of {WIDTH} numbers")
    if not all(type(number) in (int, float) and abs(number) <= LARGEST_NUMBER for number in query):
        raise HTTPException(400, f"a vector holds only numbers within ±{LARGEST_NUMBER:g}")
    return query
