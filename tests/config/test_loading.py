"""Parsing and validation of the settings file."""

import re

import msgspec
import pytest
import yaml

from stillme.config.loading import SettingsError, dump_settings, load_settings, read_default_settings_text
from stillme.config.settings import Settings

WEBHOOK_FIELDS = "type: webhook, secret: {env: S}"


@pytest.fixture
def settings_loader(tmp_path):
    def load_text(text, encoding="utf-8"):
        (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
        return load_settings(tmp_path / "config.yaml")

    return load_text


def test_default_file_lists_every_default_value(settings_loader):
    uncommented = re.sub(r"(?m)^( *)# ( *[a-z_]+:( \S+)?)$", r"\1\2", read_default_settings_text())
    assert yaml.safe_load(uncommented) == msgspec.json.decode(msgspec.json.encode(Settings()))
    assert (
        settings_loader(read_default_settings_text())
        == settings_loader(uncommented)
        == settings_loader("")
        == Settings()
    )


def test_dumped_settings_round_trip(settings_loader):
    settings = settings_loader("log_level: debug\nmodels:\n  keystroke: 'my model.bundle'")
    webhook_yaml = (
        f"outputs: [{{{WEBHOOK_FIELDS}, url: 'https://a.example', headers: {{A: b, C: {{file: d}}}}}}]"
    )
    assert settings_loader(dump_settings(settings_loader(webhook_yaml))) == settings_loader(webhook_yaml)
    assert settings.models.keystroke == "my model.bundle"
    assert settings_loader(dump_settings(settings)) == settings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_crlf_and_letter_case_are_accepted(settings_loader, encoding):
    settings = settings_loader(
        'Log-Level: DEBUG\r\n\r\nTRUST:\r\n    unknown_after_seconds: "6e1"  \r\n', encoding
    )
    assert (settings.log_level, settings.trust.unknown_after_seconds) == ("debug", 60)


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("log_level: info\ntrsut:\n", ":2: unknown setting 'trsut'; expected trust"),
        (
            "trust:\n\tunknown_after_seconds: 5",
            ":2: found character '\\t' that cannot start any token; indent with spaces",
        ),
        ("trust:\n  unknown_after_seconds: soon", ":2: unknown_after_seconds: Expected `float`"),
        ("trust:\n  unknown_after_seconds: nan", ":2: unknown_after_seconds"),
        ("trust:\n  unknown_after_seconds: -1", ":2: unknown_after_seconds"),
        ("log_level: loud", ":1: log_level must be debug or"),
        ("log_level: info\nlog_level: debug", ":2: log_level is set twice"),
        ("log_level: !!python/object/apply:os.getpid []", ":1: log_level takes a single value"),
        ("actions:\n  hooks:\n    - command: alert --loud", ":3: command takes a list"),
        ("actions:\n  hooks:\n    - states: [suspect]", ":3: Missing required argument 'command'"),
        ("outputs:\n  - path: x", ":2: an output needs one `type`"),
        ("outputs: [{type: file, path: x}, {type: file, path: y}]", "two outputs are called file"),
        ("outputs: [{type: mqtt, broker: b, password: hush}]", ":1: password must not be written inline"),
        (f"outputs: [{{{WEBHOOK_FIELDS}, url: 'http://example.com'}}]", ":1: url must be https"),
        (
            f"outputs: [{{{WEBHOOK_FIELDS}, url: 'https://a:b@example.com'}}]",
            ":1: url must not contain credentials",
        ),
        (
            f"outputs: [{{{WEBHOOK_FIELDS}, url: {{env: U}}, headers: {{X-Api-Key: k}}}}]",
            "header looks secret",
        ),
        ('identity: {host: "\\ud800"}', ":1: host contains an escape"),
        ("phone: {broker: 'host.example:1883'}", ":1: broker must be a host name or address, with no port"),
        ("- trust", ":1: expected lines"),
        ("log_level: \x00", "unreadable character"),
        pytest.param("trust: " + "[" * 2000, "nested too deeply", id="deep"),
        pytest.param("#" * 300_000, "larger than the limit", id="large"),
    ],
)
def test_invalid_settings_are_rejected_with_line_number_and_cause(settings_loader, text, expected_error):
    with pytest.raises(SettingsError, match=rf"config\.yaml.*{re.escape(expected_error)}"):
        settings_loader(text)
