"""The key in a real GNOME Keyring, with a private D-Bus session and home directory."""

import io
import json
import signal
from contextlib import closing
from hashlib import sha256

import pytest
import secretstorage
from secretstorage.util import DBusAddressWrapper, format_secret, open_session

from harness import BackgroundProcess, wait_until
from stillme.config.paths import Home
from stillme.daemon.cli import setup
from stillme.daemon.store import keys
from stillme.daemon.store.keys import load_key, load_or_create_key

NO_KEYRING = "keyring.backends.fail.Keyring"

pytestmark = pytest.mark.slow


def unlock_collection(bus, collection):
    """Unlocks `collection` with its password, bypassing the graphical prompt."""
    interface = "org.gnome.keyring.InternalUnsupportedGuiltRiddenInterface"
    secret = format_secret(open_session(bus), b"password", "text/plain")
    service = DBusAddressWrapper("/org/freedesktop/secrets", interface, bus)
    service.call("UnlockWithMasterPassword", "o(oayays)", collection.collection_path, secret)


@pytest.fixture
def keyring(desktop, tmp_path, monkeypatch):
    monkeypatch.delenv("STILLME_HOME")
    monkeypatch.setenv("PYTHON_KEYRING_BACKEND", "keyring.backends.SecretService.Keyring")
    for name in ("HOME", "XDG_DATA_HOME", "XDG_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    server = BackgroundProcess(
        ["gnome-keyring-daemon", "--foreground", "--unlock", "--components=secrets"], "password"
    )
    with closing(secretstorage.dbus_init()) as bus:
        wait_until(
            lambda: secretstorage.check_service_availability(bus) and any(tmp_path.glob("keyrings/login.*"))
        )
        collection = secretstorage.get_default_collection(bus)
        collection.server = server.process
        collection.unlock_with_password = lambda: unlock_collection(bus, collection)
        yield collection
    server.stop()


def test_key_is_stored_in_the_keyring_and_deleted_by_forget(stillme, keyring, tmp_path):
    load_or_create_key(Home.from_directory(tmp_path / "portable"))
    assert not list(keyring.get_all_items())
    first_key = load_or_create_key(Home.from_environment())
    assert [item.get_secret().decode() for item in keyring.get_all_items()] == [first_key.hex()]
    assert read_key_file() == get_keyring_reference()
    assert stillme("forget", "--yes").status == 0
    assert not list(keyring.get_all_items())
    assert load_or_create_key(Home.from_environment()) != first_key


def test_locked_keyring_does_not_stop_a_running_daemon_but_is_reported_at_startup(
    stillme, keyring, keyboard, owner, tmp_path
):
    daemon = stillme.start_daemon()
    keyring.lock()
    keyboard.type(owner.type_keys(130))
    wait_until((tmp_path / "stillme/signatures/keystroke.learning").exists)
    assert daemon.stop() == 0
    assert "unlock it" in stillme("run").error


def test_unresponsive_keyring_times_out_and_is_reported(stillme, keyring, monkeypatch, caplog):
    load_or_create_key(Home.from_environment())
    monkeypatch.setattr(keys, "WAIT_WARNING_SECONDS", 0.1)
    monkeypatch.setattr(keys, "CHECK_TIMEOUT_SECONDS", 1)
    keyring.server.send_signal(signal.SIGSTOP)
    try:
        assert "keyring cannot be used (no response within 1 s)" in stillme("doctor").out
    finally:
        keyring.server.send_signal(signal.SIGCONT)
    assert "waiting for the system keyring" in caplog.text


def test_service_reports_a_locked_keyring_and_starts_once_it_is_unlocked(stillme, keyring, keyboard, desktop):
    stillme("sensors", "enable", "keystroke", "--yes")
    load_or_create_key(Home.from_environment())
    keyring.lock()
    service = stillme.start("run", "--with-desktop")
    assert "not watching yet" in wait_until(lambda: desktop.get_notifications(critical=True))[0]
    keyring.unlock_with_password()
    service.expect_line("keystroke is up")


@pytest.fixture
def file_key(stillme, keyring, monkeypatch):
    """A key that was created before the keyring became available."""
    monkeypatch.setattr(keys, "KEYRING_FLUSH_SECONDS", 0)
    monkeypatch.setattr(setup, "_find_recommended_permissions", lambda _sensors: {})
    for name in ("keystroke", "mouse"):
        stillme("sensors", "enable", name, "--yes")
    with monkeypatch.context() as without_keyring:
        without_keyring.setenv("PYTHON_KEYRING_BACKEND", NO_KEYRING)
        return load_or_create_key(Home.from_environment())


@pytest.fixture
def setup_runner(stillme, monkeypatch):
    def run_without_installing():
        monkeypatch.setattr("sys.stdin", io.StringIO("n\n"))
        result = stillme("setup")
        assert result.status == 0
        return " ".join(result.err.split())

    return run_without_installing


def run_doctor_check(stillme, check_name):
    check_results = map(json.loads, stillme("doctor", "--json").out.splitlines())
    return next(check_result for check_result in check_results if check_result["check"] == check_name)


def read_key_file():
    return (Home.from_environment().private_directory / "key").read_text()


def get_keyring_reference():
    return f"keyring store-key-{sha256(bytes(Home.from_environment().data_directory)).hexdigest()[:12]}"


def test_forget_in_another_home_keeps_the_keyring_entry_of_0_3_0(stillme, keyring, tmp_path, monkeypatch):
    home = Home.from_environment()
    keyring.create_item("stillme", {"service": "stillme", "username": "store-key"}, b"0" * 64)
    (home.create_directory(home.private_directory) / "key").write_text("keyring")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "other"))
    assert load_or_create_key(Home.from_environment()) != bytes(32)
    assert stillme("forget", "--yes").status == 0
    assert load_key(home) == bytes(32)


def test_doctor_reports_a_key_file_and_setup_moves_it_to_the_keyring(
    stillme, keyring, file_key, setup_runner
):
    check_result = run_doctor_check(stillme, "key")
    assert not check_result["ok"]
    assert all(part in check_result["detail"] for part in ("beside the signatures", "`stillme setup`"))
    assert "signatures" in run_doctor_check(stillme, "models")["detail"]
    setup_runner()
    assert (read_key_file(), load_key(Home.from_environment())) == (get_keyring_reference(), file_key)
    assert run_doctor_check(stillme, "key") == {"check": "key", "ok": True, "detail": "in the system keyring"}


@pytest.mark.parametrize("backend", [NO_KEYRING, "keyring.backends.null.Keyring"])
def test_key_file_is_kept_unless_the_keyring_returns_the_key(file_key, setup_runner, backend, monkeypatch):
    monkeypatch.setenv("PYTHON_KEYRING_BACKEND", backend)
    assert "no system keyring" in setup_runner()
    assert read_key_file() == file_key.hex()


def test_a_different_key_in_the_keyring_is_never_overwritten(keyring, file_key, setup_runner):
    item = keyring.create_item(
        "other", {"service": "stillme", "username": get_keyring_reference().split()[1]}, b"0" * 64
    )
    assert "a different key" in setup_runner()
    assert (read_key_file(), item.get_secret()) == (file_key.hex(), b"0" * 64)
    item.delete()
    setup_runner()
    assert (read_key_file(), load_key(Home.from_environment())) == (get_keyring_reference(), file_key)


def test_crash_while_moving_the_key_does_not_lose_it(keyring, file_key, setup_runner, monkeypatch):
    with monkeypatch.context() as crash_patch:
        crash_patch.setattr(keys, "write_atomically", lambda *_: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            keys.move_key_to_keyring(Home.from_environment())
    assert read_key_file() == file_key.hex()
    setup_runner()
    assert [item.get_secret().decode() for item in keyring.get_all_items()] == [file_key.hex()]
    assert read_key_file() == get_keyring_reference()


def test_an_armed_home_keeps_its_key_file_until_the_owner_confirms(stillme, desktop, file_key, setup_runner):
    stillme("arm")
    assert "stillme confirm" in setup_runner()
    assert read_key_file() == file_key.hex()
    desktop.give_password()
    stillme("confirm")
    setup_runner()
    assert read_key_file() == get_keyring_reference()


def test_doctor_accepts_a_key_file_under_stillme_home(stillme, enrolled):
    check_result = run_doctor_check(stillme, "key")
    assert check_result["ok"]
    assert f"{enrolled}/private/key, beside the signatures" in check_result["detail"]
