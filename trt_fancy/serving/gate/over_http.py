"""The gate for HTTP."""

import asyncio
import json
import socket
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
from aiohttp import web

from trt_fancy.serving.gate import LARGEST, why_absurd

_HEADER_LENGTH = "Inference-Header-Content-Length"
_OF_ONE_HOP = frozenset(
    ("connection", "content-length", "expect", "keep-alive", "transfer-encoding")
)
_SESSION = web.AppKey("session", aiohttp.ClientSession)


def _first_wins(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Keeps the first value of a repeated key, as Triton does."""
    return dict(reversed(pairs))


def _why_absurd(given: Any, size: int) -> str:
    if not (isinstance(given, dict) and isinstance(given.get("shape"), list)):
        return ""  # Triton says what it lacks
    parameters = given.get("parameters")
    is_shared = isinstance(parameters, dict) and "shared_memory_region" in parameters
    most = LARGEST if is_shared and "data" not in given else size
    return why_absurd(given.get("name"), given["shape"], most)


def why_refused(body: bytes, header_length: str | None) -> str:
    """Says why the request must not reach Triton. Empty if it may."""
    try:
        length = len(body) if header_length is None else int(header_length)
    except ValueError:
        length = -1
    if not 0 <= length <= len(body):
        return f"{_HEADER_LENGTH} must be a number from 0 to the body's length, {len(body)}."
    text = body[:length].partition(b"\0")[0]  # Triton's parser ends there too
    try:
        request = json.loads(text, object_pairs_hook=_first_wins) if text else None
    except (ValueError, RecursionError) as error:
        return f"The request is not valid JSON: {error}."
    inputs = request.get("inputs") if isinstance(request, dict) else None
    reasons = (_why_absurd(one, len(body)) for one in inputs) if isinstance(inputs, list) else ()
    return next(filter(None, reasons), "")


def _passed_on(headers: Mapping[str, str], *dropped: str) -> list[tuple[str, str]]:
    left_out = _OF_ONE_HOP.union(dropped)
    return [(k, v) for k, v in headers.items() if k.lower() not in left_out]


async def _relay(request: web.Request) -> web.StreamResponse:
    try:
        body = await request.read()  # decompressed
    except web.RequestPayloadError as error:
        return web.json_response({"error": f"The body cannot be read: {error}"}, status=400)
    length = request.headers.get(_HEADER_LENGTH)
    if reason := why_refused(body, length):
        return web.json_response({"error": reason}, status=400)
    headers = _passed_on(request.headers, "content-encoding", _HEADER_LENGTH.lower())
    headers += [] if length is None else [(_HEADER_LENGTH, str(int(length)))]
    try:
        async with request.app[_SESSION].request(
            # Triton answers HEAD with a body, which is not valid HTTP. aiohttp leaves ours out.
            "GET" if request.method == "HEAD" else request.method,
            request.rel_url,
            headers=headers,
            data=body or None,
            allow_redirects=False,
        ) as answer:
            headers = _passed_on(answer.headers)
            if answer.content_length is not None or request.method == "HEAD":
                return web.Response(body=await answer.read(), status=answer.status, headers=headers)
            stream = web.StreamResponse(status=answer.status, headers=headers)
            await stream.prepare(request)
            with suppress(aiohttp.ClientError, ConnectionError):  # too late for a status
                async for chunk in answer.content.iter_any():
                    await stream.write(chunk)
            return stream
    except aiohttp.ClientError:
        message = "Triton is starting or stopping. Try again."
        return web.json_response({"error": message}, status=503)


@asynccontextmanager
async def relaying(listener: int, port: int, drain_seconds: int) -> AsyncIterator[None]:
    """Relays requests from the socket whose descriptor is `listener` to Triton's `port`."""
    app = web.Application(client_max_size=LARGEST)
    in_flight: set[object] = set()

    async def counted(request: web.Request) -> web.StreamResponse:
        in_flight.add(token := object())
        try:
            return await _relay(request)
        finally:
            in_flight.remove(token)

    app.router.add_route("*", "/{path:.*}", counted)
    async with aiohttp.ClientSession(
        f"http://127.0.0.1:{port}",
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
    ) as app[_SESSION]:
        runner = web.AppRunner(app, shutdown_timeout=drain_seconds, access_log=None)
        await runner.setup()
        try:
            site = web.SockSite(runner, socket.socket(fileno=listener), backlog=1024)
            await site.start()
            yield
            # aiohttp's own shutdown would stop reading the bodies that are still on their way.
            await site.stop()
            begun, deadline = set(in_flight), time.monotonic() + drain_seconds
            while (begun := begun & in_flight) and time.monotonic() < deadline:
                await asyncio.sleep(0.02)
        finally:
            await runner.cleanup()
