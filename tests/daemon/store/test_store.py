"""Permissions, encryption and failure handling of the signature store."""

import os
import secrets

import pytest

from harness import snapshot_directory, write_recording
from stillme.config.paths import Home
from stillme.daemon.store.keys import load_key, load_or_create_key


@pytest.fixture
def typing_recording(tmp_path, owner):
    return write_recording(tmp_path / "typing.jsonl", owner.type_keys(600))


def test_the_store_is_private_and_encrypted(enrolled):
    assert b"aalto" not in (enrolled / "signatures" / "keystroke.signature").read_bytes()
    for path in ("signatures", "signatures/keystroke.signature", "private", "private/key"):
        assert (enrolled / path).stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("relative_path", "corrupt", "expected_error"),
    [
        ("signatures/keystroke.signature", lambda contents: contents[:-100], "keystroke.signature: damaged"),
        ("signatures/keystroke.signature", lambda _: b"", "keystroke.signature: damaged"),
        ("private/key", lambda _: secrets.token_hex(32).encode(), "keystroke.signature: wrong key"),
        ("private/key", lambda _: b"\xff", "key: the key is damaged"),
    ],
)
def test_damage_is_reported_and_nothing_is_changed(
    stillme, enrolled, typing_recording, relative_path, corrupt, expected_error
):
    (enrolled / relative_path).write_bytes(corrupt((enrolled / relative_path).read_bytes()))
    before = snapshot_directory(enrolled)
    assert expected_error in stillme("replay", typing_recording).error
    assert snapshot_directory(enrolled) == before


def test_a_lost_key_is_not_silently_replaced(stillme, enrolled, typing_recording):
    (enrolled / "private" / "key").unlink()
    assert "the key is missing" in stillme("enroll", "--from", typing_recording).error
    assert not (enrolled / "private" / "key").exists()


def test_reenrollment_preserves_an_unreadable_signature(stillme, enrolled, typing_recording):
    old_contents = (enrolled / "signatures" / "keystroke.signature").read_bytes()
    (enrolled / "private" / "key").write_text(secrets.token_hex(32))
    assert stillme("enroll", "--from", typing_recording).status == 0
    assert (enrolled / "signatures" / "keystroke.signature.unreadable-1").read_bytes() == old_contents
    assert stillme("replay", typing_recording, "--expect", "trusted").status == 0


def test_full_disk_leaves_the_old_signature_intact(stillme, enrolled, typing_recording, monkeypatch):
    def raise_disk_full(_descriptor):
        raise OSError(28, "No space left on device")

    before = snapshot_directory(enrolled)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    assert "No space left" in stillme("enroll", "--from", typing_recording).error
    assert snapshot_directory(enrolled) == before


def test_signature_scores_with_its_embedded_model(stillme, enrolled, typing_recording):
    def replay_scores():
        return [
            (event.get("llr"), event["models"])
            for event in stillme("replay", typing_recording, "--json").json
        ]

    before = replay_scores()
    (enrolled / "config.yaml").write_text("models:\n  keystroke: gone.bundle")
    assert replay_scores() == before
    assert "gone.bundle" in stillme("config", "check").error


def test_key_is_stored_in_a_file_without_a_keyring(home, monkeypatch):
    monkeypatch.setenv("PYTHON_KEYRING_BACKEND", "keyring.backends.fail.Keyring")
    default_home = Home(home / "config.yaml", home, can_use_keyring=True)
    assert (
        load_or_create_key(default_home).hex()
        == (home / "private" / "key").read_text()
        == load_key(default_home).hex()
    )
