"""The dashboard's HTTP server. It listens on loopback, and authenticates by a secret in the URL path."""

import asyncio
import secrets
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from hmac import compare_digest
from importlib.resources import files
from typing import Protocol

import msgspec
from aiohttp import WSCloseCode, WSMsgType, web

from ...models.core.errors import RefusedError, StillmeError
from ..connections import ConnectionPool
from ..control.commands import PageCommand
from ..events.event import Event
from .backend import PenPoint
from .browser import TicketStore

_MAX_REQUEST_BYTES = 256 * 1024
_MAX_TABS = 32
_MAX_QUEUED_EVENTS = 1000
_SNAPSHOT_INTERVAL_SECONDS = 0.25
_COMMAND_DECODER: msgspec.json.Decoder[PageCommand] = msgspec.json.Decoder(PageCommand)
_CONTENT_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Backend(Protocol):
    """The source of the page's data, and the receiver of its commands."""

    def get_snapshot(self) -> object:
        """Returns the data that can change at any time. It is sent in every WebSocket message."""

    def get_facts(self) -> object:
        """Returns the data that changes only with an event other than a score."""

    async def read_history(self, days: float) -> object: ...

    async def execute_command(self, command: PageCommand) -> object: ...

    def submit_pen_points(self, points: list[PenPoint]) -> None: ...


class DashboardServer:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._host = f"127.0.0.1:{self._listener.getsockname()[1]}"
        # The secret is not a cookie, since browsers would send a cookie to every port of this host.
        self._secret = secrets.token_urlsafe(32)
        self._tickets = TicketStore()
        self._connection_pool = ConnectionPool()
        self._tab_queues: set[asyncio.Queue[Event]] = set()
        page_directory = files(f"{__package__}.page")
        self._static_files = {
            file.name: file.read_bytes()
            for file in page_directory.iterdir()
            if file.name.rpartition(".")[2] in _CONTENT_TYPES
        }

    def create_url(self, *, once: bool = False) -> str:
        """Returns the page's URL. If `once` is set, it holds a single-use ticket instead of the secret."""
        return f"http://{self._host}/{self._tickets.issue_ticket() if once else self._secret}/"

    def publish(self, event: Event) -> None:
        """Queues `event` for every open tab. A tab whose queue is full is disconnected, and reconnects."""
        for queue in list(self._tab_queues):
            try:
                queue.put_nowait(event)
            except asyncio.QueueFull:
                self._tab_queues.remove(queue)

    async def serve(self) -> None:
        application = web.Application(
            middlewares=[self._authenticate_request], client_max_size=_MAX_REQUEST_BYTES
        )
        application.on_response_prepare.append(_add_security_headers)
        application.add_routes(
            [
                web.get("/{secret}/events", self._handle_websocket),
                web.get("/{secret}/history", self._handle_history),
                web.post("/{secret}/action", self._handle_command),
                web.post("/{secret}/pen", self._handle_pen_points),
                web.get("/{secret}/{file:[a-z.]*}", self._handle_static_file),
            ]
        )
        # An access log would expose the secret.
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1, handler_cancellation=True)
        await runner.setup()
        assert runner.server is not None
        try:
            async with self._connection_pool.accept_connections(self._listener, runner.server):
                await asyncio.Event().wait()
        finally:
            await runner.cleanup()

    @web.middleware
    async def _authenticate_request(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        """Checks the Host, the Origin and the secret, and converts `handler`'s errors to JSON."""
        # Browsers omit the Origin header only from read-only requests.
        origin = request.headers.get("Origin", f"http://{self._host}" if request.method == "GET" else "")
        (token,) = request.raw_path.split("/")[1:2] or [""]
        has_secret = compare_digest(token.encode(errors="replace"), self._secret.encode())
        is_same_origin = request.headers.get("Host") == self._host and origin == f"http://{self._host}"
        if (
            is_same_origin
            and not has_secret
            and self._tickets.redeem_ticket(token, request.get_extra_info("socket"))
        ):
            raise web.HTTPFound(self.create_url())
        if not (is_same_origin and has_secret):
            raise web.HTTPForbidden(text="Open this page with `stillme dashboard`.")
        if request.transport:
            self._connection_pool.protect_connection(request.transport)
        try:
            return await handler(request)
        except (StillmeError, OSError) as error:
            return _create_json_response(
                {"error": str(error), "refused": isinstance(error, RefusedError)}, 409
            )
        except ValueError, RecursionError:
            return _create_json_response({"error": "the daemon did not understand the request"}, 400)

    async def _handle_static_file(self, request: web.Request) -> web.Response:
        name = request.match_info["file"] or "index.html"
        if name not in self._static_files:
            raise web.HTTPNotFound
        return web.Response(
            body=self._static_files[name],
            content_type=_CONTENT_TYPES[name.rpartition(".")[2]],
            charset="utf-8",
        )

    async def _handle_history(self, request: web.Request) -> web.Response:
        return _create_json_response(await self._backend.read_history(float(request.query.get("days", 1))))

    async def _handle_command(self, request: web.Request) -> web.Response:
        return _create_json_response(
            await self._backend.execute_command(_COMMAND_DECODER.decode(await request.read()))
        )

    async def _handle_pen_points(self, request: web.Request) -> web.Response:
        self._backend.submit_pen_points(msgspec.json.decode(await request.read(), type=list[PenPoint]))
        return _create_json_response(None)

    async def _handle_websocket(self, request: web.Request) -> web.StreamResponse:
        # Use a WebSocket, since six HTTP event streams would exhaust a browser's connections to one host.
        websocket = web.WebSocketResponse(compress=False, max_msg_size=1)
        await websocket.prepare(request)
        if len(self._tab_queues) >= _MAX_TABS:
            await websocket.close(code=WSCloseCode.TRY_AGAIN_LATER)
            return websocket
        queue: asyncio.Queue[Event] = asyncio.Queue(_MAX_QUEUED_EVENTS)
        self._tab_queues.add(queue)
        sender_task = asyncio.create_task(self._send_updates(websocket, queue))
        try:
            # The page sends no message except the close frame.
            await websocket.receive()
        finally:
            self._tab_queues.discard(queue)
            sender_task.cancel()
        return websocket

    async def _send_updates(self, websocket: web.WebSocketResponse, queue: asyncio.Queue[Event]) -> None:
        """Sends a message after each batch of events, and at least every `_SNAPSHOT_INTERVAL_SECONDS`."""
        events: list[Event] = []
        facts = self._backend.get_facts()
        with suppress(ConnectionError):
            while queue in self._tab_queues:
                message = {"now": self._backend.get_snapshot(), "facts": facts, "events": events}
                await websocket.send_frame(msgspec.json.encode(message), WSMsgType.TEXT)
                events = []
                with suppress(TimeoutError):
                    events.append(await asyncio.wait_for(queue.get(), _SNAPSHOT_INTERVAL_SECONDS))
                events += (queue.get_nowait() for _ in range(queue.qsize()))
                facts = self._backend.get_facts() if any(event.kind != "score" for event in events) else None
            await websocket.close()


async def _add_security_headers(_request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_SECURITY_HEADERS)


def _create_json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")
