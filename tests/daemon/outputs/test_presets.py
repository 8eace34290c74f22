"""Tests the webhook presets. Setting STILLME_OPENSEARCH to a server's URL adds a test against it."""

import json
import os
import uuid

import pytest

from harness import wait_until
from receivers import WebReceiver, create_server_certificate, fetch_url, write_config_file


@pytest.fixture
def receiver(home, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "secret-token")
    with WebReceiver(tls_files := create_server_certificate(tmp_path)) as receiver:
        receiver.output = {
            "type": "webhook",
            "url": receiver.url,
            "ca_file": tls_files[0],
            "secret": {"env": "TOKEN"},
        }
        yield receiver


def run_output_test(stillme):
    return json.loads(stillme("outputs", "test", "--json").out)


def test_splunk_request_has_the_metadata_and_the_token(stillme, home, receiver):
    write_config_file(home, receiver.output | {"preset": "splunk"}, identity={"host": "desk"})
    result = run_output_test(stillme)
    ((_, headers, body),) = receiver.accepted_requests
    envelope = json.loads(body)
    assert (headers["Authorization"], envelope["host"], envelope["sourcetype"]) == (
        "Splunk secret-token",
        "desk",
        "stillme:native",
    )
    assert (envelope["event"]["id"], envelope["time"] > 1e9) == (result["id"], True)


@pytest.mark.parametrize(
    ("status", "expected_ok", "expected_detail"),
    [(201, True, "accepted"), (409, True, "accepted"), (429, False, "429"), (400, False, "400")],
)
def test_elasticsearch_result_depends_on_the_item_status_not_the_http_status(
    stillme, home, receiver, status, expected_ok, expected_detail
):
    write_config_file(home, receiver.output | {"preset": "elasticsearch", "format": "ecs"})
    receiver.response = (200, json.dumps({"items": [{"create": {"status": status}}]}).encode(), {})
    result = run_output_test(stillme)
    ((_, headers, body),) = receiver.accepted_requests
    assert (result["ok"], expected_detail in result["detail"], headers["Authorization"]) == (
        expected_ok,
        True,
        "ApiKey secret-token",
    )
    assert json.loads(body.splitlines()[0]) == {"create": {"_id": result["id"]}}


class FakeBulkIndex:
    """Responds to bulk requests. It fails every document with status 400 while `error_type` is set."""

    def __init__(self, error_type):
        self.error_type, self.documents = error_type, {}

    def __call__(self, body):
        documents, error_type = list(map(json.loads, body.splitlines()[1::2])), self.error_type
        item_result = {"status": 400, "error": {"type": error_type}} if error_type else {"status": 201}
        if not error_type:
            self.documents |= {document["id"]: document for document in documents}
        return 200, json.dumps({"items": [{"create": item_result}] * len(documents)}).encode(), {}


@pytest.mark.parametrize(
    "error_type", ["validation_exception", "illegal_argument_exception", "index_closed_exception"]
)
def test_temporary_status_400_loses_no_event(stillme, keyboard, home, receiver, error_type):
    write_config_file(home, receiver.output | {"preset": "elasticsearch"})
    receiver.response = index = FakeBulkIndex(error_type)
    stillme.start_daemon().expect_line("the output webhook is down", error_type)
    assert stillme.get_status()["outputs"]["webhook"]["health"] == "down"
    index.error_type = None
    wait_until(lambda: any(document.get("audit") == "output-up" for document in index.documents.values()))
    assert [document["serial"] for document in index.documents.values()] == list(
        range(1, len(index.documents) + 1)
    )
    status = stillme.get_status()["outputs"]["webhook"]
    assert (status["health"], status["dropped"]) == ("up", 0)


@pytest.mark.parametrize("names", [["a"], ["a", "b"]])
def test_outputs_that_reject_everything_are_down_and_do_not_loop(stillme, keyboard, home, receiver, names):
    output = receiver.output | {"preset": "elasticsearch", "kinds": ["audit"]}
    write_config_file(home, *(output | {"name": name} for name in names))
    receiver.response = index = FakeBulkIndex("document_parsing_exception")

    def get_statuses():
        outputs = stillme.get_status()["outputs"].values()
        return {(status["health"], status["backlog"], status["dropped"]) for status in outputs}

    stillme.start_daemon()
    # Each output drops `consent-given`, `started`, and every output's `output-rejected` events for them.
    drop_count = 2 * (1 + len(names))
    wait_until(lambda: get_statuses() == {("down", 0, drop_count)})
    index.error_type = None
    stillme("arm")
    wait_until(lambda: get_statuses() == {("up", 0, drop_count)})


@pytest.mark.skipif("STILLME_OPENSEARCH" not in os.environ, reason="STILLME_OPENSEARCH is not set")
@pytest.mark.parametrize("format_name", ["native", "ecs", "ocsf"])
def test_real_opensearch_indexes_every_event_of_a_takeover(
    stillme, keyboard, enrolled, intruder, format_name
):
    index_url = f"{os.environ['STILLME_OPENSEARCH']}/stillme-{uuid.uuid4()}"
    kinds = ["score", "state", "sensor", "action", "audit"]
    common_settings = {"format": format_name, "kinds": kinds}
    output = {"type": "webhook", "preset": "elasticsearch", "url": f"{index_url}/_bulk"}
    write_config_file(enrolled, output | common_settings, {"type": "file", "path": "copy"} | common_settings)
    daemon = stillme.start_daemon()
    keyboard.type(intruder.type_keys(3000))
    wait_until(lambda: stillme.get_status()["sensors"]["keystroke"]["samples"] == 6000)
    wait_until(lambda: not stillme.get_status()["outputs"]["webhook"]["backlog"])
    daemon.stop()
    fetch_url(f"{index_url}/_refresh")
    assert (
        json.loads(fetch_url(f"{index_url}/_count"))["count"]
        == len((enrolled / "copy").read_text().splitlines())
        > 100
    )
