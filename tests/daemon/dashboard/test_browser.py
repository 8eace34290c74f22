import os
import socket

import pytest

from stillme.daemon.dashboard import browser


@pytest.fixture
def connection():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as server_connection,
    ):
        yield server_connection


def test_a_ticket_is_single_use_and_another_user_cannot_redeem_it(connection, monkeypatch):
    store = browser.TicketStore()
    ticket, uid = store.issue_ticket(), os.getuid()
    with monkeypatch.context() as other_user_patch:
        other_user_patch.setattr(os, "getuid", lambda: uid + 1)
        assert not store.redeem_ticket(ticket, connection)
    assert [store.redeem_ticket(candidate, connection) for candidate in ("guess", ticket, ticket)] == [
        False,
        True,
        False,
    ]


def test_a_ticket_expires(connection, monkeypatch):
    monkeypatch.setattr(browser, "TICKET_LIFETIME_SECONDS", 0)
    store = browser.TicketStore()
    assert not store.redeem_ticket(store.issue_ticket(), connection)


def test_under_the_unit_the_user_manager_starts_the_browser(tmp_path, monkeypatch):
    (program := tmp_path / "systemd-run").write_text('#!/bin/sh\necho "$@" >"$0.log"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "notify"))
    assert browser.open_in_browser("about:${blank}")
    assert program.with_suffix(".log").read_text().endswith(" -- xdg-open about:$${blank}\n")
