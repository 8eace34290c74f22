"""Text from the settings, the environment and paths cannot send escape codes to the terminal."""

import io
import json

import pytest

from stillme.daemon.installer import permissions
from stillme.daemon.installer.permissions import Permission

ESCAPE_CODES = "\x1b]0;title\x07\x9b2J"


@pytest.fixture(autouse=True)
def output_with_escape_codes(home, monkeypatch):
    home.mkdir()
    (home / "config.yaml").write_text(json.dumps({"outputs": [{"type": "file", "path": ESCAPE_CODES}]}))
    monkeypatch.setattr("sys.stdin", io.StringIO("n\nn\nn\nn\n"))


def assert_escaped(result):
    assert r"\x1b" in result.err
    assert (result.out + result.err).replace("\n", "").isprintable()


@pytest.mark.parametrize("command", ["sensors enable keystroke", "setup"])
def test_consent_text_escapes_an_output_path(stillme, command):
    assert_escaped(stillme(*command.split()))


def test_setup_escapes_its_messages(stillme, home, monkeypatch):
    for name in ("keystroke", "mouse"):
        stillme("sensors", "enable", name, "--yes")
    monkeypatch.setattr(
        permissions, "create_permission", lambda *_: Permission(ESCAPE_CODES, home / "absent", "")
    )
    assert_escaped(stillme("setup"))
