"""Authentication and origin checks of the dashboard's HTTP server."""

import http.client
import socket
from urllib.parse import urlsplit

import psutil

from browsing import get_dashboard_url
from harness import wait_until


def test_server_starts_on_demand_and_rejects_unauthorized_requests(stillme, keyboard, owner):
    daemon = psutil.Process(stillme.start_daemon().process.pid)
    assert daemon.net_connections("inet") == []
    url = urlsplit(get_dashboard_url(stillme))
    assert {connection.laddr.ip for connection in daemon.net_connections("inet")} == {"127.0.0.1"}
    assert url.path not in stillme("status", "--json").out

    def send_request(path, body=None, **headers):
        connection = http.client.HTTPConnection(url.netloc)
        connection.request("POST" if body else "GET", path, body, headers)
        with connection.getresponse() as response:
            connection.close()
            return response

    page_origin, arm_command = f"http://{url.netloc}", '{"name": "arm"}'
    assert "default-src 'none'" in send_request(url.path).headers["Content-Security-Policy"]
    rejected_responses = [
        *(
            send_request(path)
            for path in ("/", "/guess/", "/guess/app.js", "/guess/events", "/guess/history")
        ),
        send_request(url.path, Host=f"rebound.example:{url.port}"),
        *(send_request(url.path + route, Origin="http://other.example") for route in ("history", "events")),
        *(
            send_request(f"{url.path}action", arm_command, **headers)
            for headers in ({}, {"Origin": "null"}, {"Origin": "http://127.0.0.1:1"})
        ),
    ]
    assert {response.status for response in rejected_responses} == {403}
    assert not stillme.get_status()["armed"]
    assert [
        send_request(f"{url.path}action", body, Origin=page_origin).status for body in ("[", arm_command)
    ] == [400, 200]
    assert stillme.get_status()["armed"]

    # A client that never reads its WebSocket must not block the daemon.
    with socket.create_connection((url.hostname, url.port)) as stalled_client:
        upgrade_headers = "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\n"
        upgrade_headers += f"Sec-WebSocket-Key: {'A' * 22}==\r\nHost: {url.netloc}"
        stalled_client.sendall(f"GET {url.path}events HTTP/1.1\r\n{upgrade_headers}\r\n\r\n".encode())
        assert b" 101 " in stalled_client.recv(20)
        keyboard.type(owner.type_keys(130))
        wait_until(lambda: stillme.get_status()["sensors"]["keystroke"]["progress"] > 0)
