"""Idle connections to each listener of a daemon that has the usual limit of 1,024 descriptors."""

import http.client
import resource
import socket
import ssl
from contextlib import ExitStack
from functools import partial
from urllib.parse import urlsplit

import psutil
import pytest

from browsing import get_dashboard_url
from harness import wait_until
from receivers import create_server_certificate, fetch_url, find_free_port, write_config_file
from stillme.config.paths import Home
from stillme.daemon.control.check import stream_states
from stillme.daemon.control.endpoint import Endpoint

CONNECTION_COUNT = 1100

pytestmark = pytest.mark.slow


@pytest.fixture
def open_connections():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 8 * CONNECTION_COUNT), limits[1]))
    with ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        yield lambda connect: [stack.enter_context(connect()) for _ in range(CONNECTION_COUNT)]


def test_idle_connections_do_not_block_commands_the_dashboard_state_followers_or_locking(
    stillme, keyboard, desktop, lock_listener, enrolled, intruder, open_connections
):
    stillme.command_prefix = ["prlimit", "--nofile=1024"]
    daemon = psutil.Process(stillme.start_daemon().process.pid)
    assert stillme("arm").status == 0
    home, dashboard_url = Home.from_directory(enrolled), get_dashboard_url(stillme)
    address = urlsplit(dashboard_url)
    watcher, earlier_follower = stillme.start_watcher(), stream_states(home, timeout_seconds=40)
    next(earlier_follower)
    dashboard_connection = http.client.HTTPConnection(address.netloc)
    dashboard_connection.request("GET", address.path)
    dashboard_connection.getresponse().read()
    descriptor_count = daemon.num_fds()

    open_connections(partial(socket.create_connection, (address.hostname, address.port)))
    open_connections(lambda: Endpoint(home).connect()[0])
    open_connections(lambda: Endpoint(home, read_only=True).connect()[0])

    later_follower = stream_states(home, timeout_seconds=40)
    next(later_follower)
    assert stillme.get_status()["protecting"]
    assert "<title>" in fetch_url(dashboard_url)
    assert daemon.num_fds() <= descriptor_count + 64 + 64 + 128
    dashboard_connection.request("GET", address.path)
    assert dashboard_connection.getresponse().status == 200
    dashboard_connection.close()
    keyboard.type(intruder.type_keys(200))
    wait_until(desktop.count_lock_requests)
    watcher.expect_event(kind="state", state="untrusted")
    for follower in (earlier_follower, later_follower):
        assert any(message["state"] == "untrusted" for message in follower)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_idle_connections_do_not_block_a_prometheus_scrape(
    stillme, keyboard, home, tmp_path, open_connections, scheme
):
    port, (certificate_file, key_file) = find_free_port(), create_server_certificate(tmp_path)
    tls = {"certificate_file": certificate_file, "key_file": key_file} if scheme == "https" else {}
    write_config_file(home, {"type": "prometheus", "port": port} | tls)
    daemon = stillme.start_daemon()
    wait_until(lambda: stillme.get_status()["outputs"]["prometheus"]["health"] == "up")
    process = psutil.Process(daemon.process.pid)
    descriptor_count = process.num_fds()
    open_connections(partial(socket.create_connection, ("127.0.0.1", port), timeout=10))
    context = ssl.create_default_context(cafile=certificate_file)
    assert "stillme_armed" in fetch_url(f"{scheme}://127.0.0.1:{port}/metrics", context)
    wait_until(lambda: process.num_fds() <= descriptor_count + 64)
    assert daemon.stop() == 0
