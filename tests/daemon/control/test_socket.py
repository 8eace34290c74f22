import asyncio
import json
import threading
import tracemalloc
from contextlib import ExitStack, suppress

import pytest

from harness import serve_sockets
from stillme.config.paths import Home
from stillme.daemon.control.client import send_request
from stillme.daemon.control.commands import GetStatus, Import
from stillme.daemon.control.endpoint import Endpoint
from stillme.daemon.events.event import Event
from stillme.daemon.events.status import Status
from stillme.daemon.store.state import read_lock_state
from stillme.models.core.errors import StillmeError

STATUS = Status("trusted", 0.9, 1, {})


async def return_status(_command, _caller):
    return STATUS


def test_the_windows_loopback_endpoint_requires_its_secret(home):
    endpoint = Endpoint(Home.from_directory(home), unix=False)

    async def run_scenario():
        async with serve_sockets(Home.from_directory(home), return_status, use_unix_sockets=False):
            assert (await asyncio.to_thread(send_request, endpoint, GetStatus()))["trust"] == STATUS.trust
            port_file = home / "private" / "control.port"
            port_file.write_text(f"{port_file.read_text().split()[0]} guess")
            with pytest.raises(StillmeError, match="did not understand"):
                await asyncio.to_thread(send_request, endpoint, GetStatus())

    asyncio.run(run_scenario())


def test_a_watcher_that_never_reads_is_dropped(home):
    long_home = Home.from_directory(home / ("long" * 40))
    endpoint = Endpoint(long_home)

    async def run_scenario():
        watcher_joined = asyncio.Event()
        async with serve_sockets(long_home, return_status, watcher_joined.set) as server:
            with endpoint.connect()[0] as connection, connection.makefile("rb") as lines:
                connection.sendall(b'{"version": 2, "size": 16}\n{"name":"watch"}')
                await watcher_joined.wait()
                for seq in range(5000):
                    server.publish_event(Event(1, seq, "heartbeat", 0, "trusted", 1, reason="long " * 100))
                assert 0 < len(await asyncio.to_thread(lines.readlines)) < 5000

    asyncio.run(run_scenario())


def test_a_client_with_another_protocol_version_gets_a_mismatch_error(home):
    endpoint = Endpoint(Home.from_directory(home))

    async def run_scenario():
        async with serve_sockets(Home.from_directory(home), return_status):
            with endpoint.connect()[0] as connection:
                # The request format of version 0.2.0.
                connection.sendall(b'{"command":"status","secret":"","text":"","audit":null}\n')
                return json.loads(await asyncio.to_thread(connection.recv, 1000))["error"]

    assert "different versions of stillme (protocol 2 and 1); restart the daemon" in asyncio.run(
        run_scenario()
    )


def test_a_daemon_with_another_protocol_version_is_reported_and_not_bypassed(stillme, home):
    listener, _ = Endpoint(Home.from_directory(home)).listen()
    listener.listen()

    def reply_as_version_0_2_0():
        with listener, listener.accept()[0] as connection:
            connection.recv(1000)
            connection.sendall(b'{"error":"the daemon did not understand the request"}\n')

    threading.Thread(target=reply_as_version_0_2_0, daemon=True).start()
    assert "different versions of stillme (protocol 1 and 2)" in stillme("arm").error
    assert not read_lock_state(Home.from_directory(home)).armed


def test_incomplete_commands_share_one_memory_limit(home, monkeypatch):
    limit_bytes = 2**22
    monkeypatch.setattr("stillme.daemon.control.server.MAX_COMMAND_BYTES", limit_bytes)
    monkeypatch.setattr("stillme.daemon.control.server.TIMEOUT_SECONDS", None)
    endpoint = Endpoint(Home.from_directory(home))
    incomplete_request = b'{"version": 2, "size": %d}\n%b' % (limit_bytes, bytes(limit_bytes * 3 // 4))

    def send_requests():
        with ExitStack() as stack:
            tracemalloc.start()
            stack.callback(tracemalloc.stop)
            for _ in range(40):
                with suppress(ConnectionError):
                    stack.enter_context(endpoint.connect()[0]).sendall(incomplete_request)
            assert tracemalloc.get_traced_memory()[1] < 3 * limit_bytes
            assert (
                send_request(endpoint, Import({"keystroke": bytes(limit_bytes // 4)}))["trust"]
                == STATUS.trust
            )

    async def run_scenario():
        async with serve_sockets(Home.from_directory(home), return_status):
            await asyncio.to_thread(send_requests)

    asyncio.run(run_scenario())
