import json
import re
import sqlite3
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema
from sigma.backends.sqlite import sqliteBackend
from sigma.collection import SigmaCollection

from harness import write_recording
from receivers import write_config_file
from scenes import concatenate_samples
from stillme.config.settings import IdentitySettings, Settings
from stillme.daemon.events import caep
from stillme.daemon.events.enrichment import EventEnricher
from stillme.daemon.events.event import Event
from stillme.daemon.events.formats import encode_syslog_message, get_renderer

DOCS_DIRECTORY = Path(__file__).parents[3] / "docs"
EVENT_TIME = "2027-01-02T09:30:00.125+00:00"
MALICIOUS_TEXT = 'a|b=c\\d"] suser=root\r\nCEF:0|x\x1b[2J\u2028é'
NON_STATE_EVENT_FIELDS = [
    {"kind": "heartbeat"},
    {"kind": "score", "modality": "keystroke", "llr": -1.5},
    {"kind": "sensor", "modality": "pen", "health": "down", "reason": MALICIOUS_TEXT},
    {"kind": "action", "action": "lock", "ok": False, "reason": "no locker"},
    {"kind": "audit", "audit": "output-overflow", "output": "siem", "dropped": 3, "test": True},
]


def create_events(*steps, host="laptop-17", user="owner"):
    """Returns one enriched event per step. A step is a state to enter, or a dict of event fields."""
    enricher, state, events = EventEnricher(Settings(identity=IdentitySettings(host, user))), "trusted", []
    for seq, step in enumerate(steps, 1):
        fields = step
        if isinstance(step, str):
            shares = {"keystroke": 1.0} if state != "paused" else {}
            fields, state = {"kind": "state", "previous": state, "reason": "why", "shares": shares}, step
        event = Event(schema=1, seq=seq, t=seq, state=state, trust=0.18, time=EVENT_TIME, **fields)
        events.append(enricher.enrich_event(event, {"keystroke": "abc"}))
    return events


@pytest.fixture(scope="module")
def validate_ocsf():
    schema = OcsfJsonSchemaEmbedded(get_ocsf_schema(version="1.8.0"))
    validators = {
        uid: Draft202012Validator(schema.get_class_schema(class_name=name, profiles=["host"]))
        for uid, name in ((2004, "detection_finding"), (0, "base_event"))
    }

    def validate_line(line):
        document = json.loads(line)
        validators[document["class_uid"]].validate(document)
        assert document["type_uid"] == 100 * document["class_uid"] + document["activity_id"]
        return document

    return validate_line


def test_episode_stays_open_until_the_state_is_trusted():
    states = ("unknown", "suspect", "unknown", "untrusted", "paused", "untrusted", "trusted", "untrusted")
    events = create_events(*states)
    assert [event.finding for event in events] == [None, "opened", *["updated"] * 4, "closed", "opened"]
    assert [event.episode for event in events] == [None, *[events[1].id] * 6, events[7].id]
    assert [caep.get_risk_level_change(event) for event in events if caep.get_risk_level_change(event)] == [
        ("LOW", "MEDIUM"),
        ("MEDIUM", "HIGH"),
        ("HIGH", "LOW"),
        ("LOW", "HIGH"),
    ]


@pytest.mark.parametrize("name", ["laptop-17", MALICIOUS_TEXT])
def test_ocsf_output_matches_its_schema_for_every_event_kind(validate_ocsf, name):
    events = create_events(
        "suspect", "untrusted", *NON_STATE_EVENT_FIELDS, "paused", "trusted", host=name, user=name
    )
    documents = [validate_ocsf(get_renderer("ocsf")(event)) for event in events]
    findings = [document for document in documents if document["class_uid"] == 2004]
    finding_fields = [
        (finding["activity_id"], finding["status_id"], finding["severity_id"]) for finding in findings
    ]
    assert finding_fields == [(1, 1, 3), (2, 2, 4), (2, 2, 4), (3, 4, 1)]
    assert len({finding["finding_info"]["uid"] for finding in findings}) == 1
    assert {(document["time"], document["actor"]["user"]["name"]) for document in documents} == {
        (1798882200125, name)
    }
    assert findings[0]["risk_score"] == 82


def test_ecs_marks_only_open_findings_as_alerts():
    documents = [
        json.loads(get_renderer("ecs")(event))
        for event in create_events("untrusted", *NON_STATE_EVENT_FIELDS, "trusted")
    ]
    assert [(document["event"]["kind"], document["event"]["action"]) for document in documents] == [
        ("alert", "state.untrusted"),
        ("state", "heartbeat"),
        ("metric", "score"),
        ("event", "sensor.down"),
        ("event", "action.lock"),
        ("event", "audit.output-overflow"),
        ("event", "state.trusted"),
    ]
    assert documents[0]["@timestamp"] == "2027-01-02T09:30:00.125Z"
    assert (documents[0]["host"], documents[0]["stillme"]["trust"]) == ({"name": "laptop-17"}, 0.18)


def test_cef_and_syslog_escape_special_characters():
    (event,) = create_events("untrusted", host=MALICIOUS_TEXT, user='CORP\\a"]')
    line = get_renderer("cef")(msgspec.structs.replace(event, version="1|2\\"))
    assert line.startswith(
        r"CEF:0|stillme|stillme|1\|2\\|state.untrusted|Session takeover|8|rt=1798882200125 "
    )
    assert r' dvchost=a|b\=c\\d"] suser\=root\r\nCEF:0|x\\x1b[2J\\u2028é suser=CORP\\a"] cat=state ' in line
    assert encode_syslog_message(event, "text", 10, 32473).decode() == (
        "<82>1 2027-01-02T09:30:00.125Z a_b_c_d___suser_root__CEF:0_x__2J__ stillme - state.untrusted "
        rf'[stillme@32473 state="untrusted" trust="0.18" user="CORP\\a\"\]" id="{event.id}"] text'
    )


@given(st.text(min_size=1))
def test_arbitrary_names_cannot_inject_lines_or_cef_keys(name):
    baseline_event, event = (
        create_events({"kind": "sensor", "health": "up", "reason": text}, host=text, user=text)[0]
        for text in ("x", name)
    )
    assert all(
        get_renderer(format_name)(event).isprintable() for format_name in ("native", "ocsf", "ecs", "cef")
    )
    assert msgspec.json.decode(get_renderer("native")(event), type=Event) == event
    expected_keys, actual_keys = (
        re.findall(r"(\w+)=", re.sub(r"\\.", "_ ", get_renderer("cef")(rendered_event)))
        for rendered_event in (baseline_event, event)
    )
    assert expected_keys == actual_keys


def test_published_schema_is_current_and_validates_every_event_kind(stillme):
    schema = json.loads((DOCS_DIRECTORY / "event.schema.json").read_text())
    assert schema == json.loads(stillme("outputs", "schema").out)
    validator = Draft202012Validator(schema)
    for event in create_events("suspect", *NON_STATE_EVENT_FIELDS):
        document = json.loads(get_renderer("native")(event))
        evidence = [{"ago": 0, "modality": "mouse", "llr": -3, "weight": 1}]
        validator.validate(document | {"overview": {"days": 3}, "evidence": evidence})
        assert not validator.is_valid(document | {"trust": 2})


def test_replay_outputs_the_same_episode_in_every_format(
    stillme, enrolled, owner, intruder, tmp_path, validate_ocsf
):
    write_config_file(
        enrolled, {"type": "file", "path": "events"}, identity={"host": "desk", "user": "owner"}
    )
    path = write_recording(
        tmp_path / "r",
        concatenate_samples(owner.type_keys(200), intruder.type_keys(200), owner.type_keys(300)),
    )
    events = stillme("replay", path, "--format", "native").json
    assert events == stillme("replay", path, "--json").json
    assert len({event["id"] for event in events}) == len(events)
    assert {(event["host"], event["user"], *event["models"]) for event in events} == {
        ("desk", "owner", "keystroke")
    }
    finding_ids = [event["id"] for event in events if "finding" in event]
    findings = list(map(validate_ocsf, stillme("replay", path, "--format", "OCSF").out.splitlines()))
    assert [finding["metadata"]["uid"] for finding in findings] == finding_ids
    assert (findings[0]["activity_id"], findings[-1]["activity_id"]) == (1, 3)
    event_ids = [event["id"] for event in events]
    assert [
        document["event"]["id"] for document in stillme("replay", path, "--format", "ecs").json
    ] == event_ids
    assert (
        re.findall(r"(?m)^CEF.* externalId=(\S+)", stillme("replay", path, "--format", "cef").out)
        == event_ids
    )
    assert not (enrolled / "events").exists()


def test_watch_and_history_accept_the_format_option(stillme, x_server, validate_ocsf):
    daemon, watcher = stillme.start_daemon(), stillme.start("watch", "--format", "cef")
    watcher.expect_line("CEF:0|", "|heartbeat|")
    stillme("pause")
    watcher.expect_line("|audit.paused|")
    assert (daemon.stop(), watcher.wait()) == (0, 0)
    lines = stillme("history", "--format", "ocsf", "--kind", "audit").out.splitlines()
    names = [validate_ocsf(line)["activity_name"] for line in lines]
    assert names == ["audit.consent-given", "audit.started", "audit.paused", "audit.stopped"]


def test_sigma_rule_matches_only_takeovers_and_tampering():
    rules = SigmaCollection.from_yaml((DOCS_DIRECTORY / "teams/sigma-rule.yml").read_text())
    (query,) = sqliteBackend().convert(rules)
    stopped_fields, refused_fields = ({"kind": "audit", "audit": name} for name in ("stopped", "refused"))
    events = create_events(
        stopped_fields,
        "suspect",
        "untrusted",
        *NON_STATE_EVENT_FIELDS[:2],
        refused_fields,
        stopped_fields,
        "trusted",
    )
    database = sqlite3.connect(":memory:")
    database.execute("CREATE TABLE logs (seq, kind, state, audit, host, user, episode, reason)")
    rows = [(event.seq, event.kind, event.state, event.audit) for event in events]
    database.executemany("INSERT INTO logs (seq, kind, state, audit) VALUES (?, ?, ?, ?)", rows)
    matches = database.execute(
        re.sub("SELECT .*? FROM", "SELECT seq FROM", query).replace("<TABLE_NAME>", "logs")
    )
    assert [seq for (seq,) in matches] == [3, 6, 7]
