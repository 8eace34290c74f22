"""The MQTT output: publishes a desktop's events, its latest state and its availability."""

import secrets
import socket
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from hashlib import sha256
from typing import Any, NamedTuple
from urllib.parse import quote

from msgspec.structs import replace
from paho.mqtt.client import Client, MQTTv5
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from ...collectors.credentials import create_tls_context, read_secret
from ...config.outputs import MqttOutput
from ...config.paths import Home
from ...config.values import get_mqtt_port
from ...models.core.errors import StillmeError
from .. import __version__
from ..events.event import STATES_WITH_EVIDENCE, Event, Overview
from ..events.formats import get_renderer, render_native
from ..events.semantics import encode_json_line
from .sender import TIMEOUT_SECONDS, Origin, Sender

KEEPALIVE_SECONDS = 20
ONLINE_PAYLOAD, _OFFLINE_PAYLOAD = "online", "offline"
_MAX_INFLIGHT_MESSAGES = 20

_ENTITY_EXPIRY_SECONDS = 60
# Without recent evidence, Home Assistant shows no value instead of 50%.
_TRUST_TEMPLATE = (
    "{{ (100 * value_json.trust) | round | int"
    f" if value_json.state in {STATES_WITH_EVIDENCE} else None }}}}"
)
_HOME_ASSISTANT_ENTITIES = {
    "state": {"platform": "sensor", "name": "State", "value_template": "{{ value_json.state }}"},
    "trust": {
        "platform": "sensor",
        "name": "Trust",
        "unit_of_measurement": "%",
        "state_class": "measurement",
        "value_template": _TRUST_TEMPLATE,
    },
    "takeover": {
        "platform": "binary_sensor",
        "name": "Takeover",
        "device_class": "problem",
        "value_template": "{{ 'ON' if value_json.get('peak') == 'untrusted'"
        " and value_json.get('finding') != 'closed' else 'OFF' }}",
    },
}


def escape_topic_level(name: str) -> str:
    """Escapes `name` as one level of an MQTT topic, so that it cannot add a level or a wildcard."""
    return quote(name, safe="@")


def create_random_client_id() -> str:
    """Returns 23 letters and digits, which every broker must accept. A broker may refuse an empty id."""
    return f"stillme{secrets.token_hex(8)}"


def create_broker_error(address: tuple[str, int], problem: str) -> StillmeError:
    return StillmeError("the broker at {}:{} {}".format(*address, problem))


class _Message(NamedTuple):
    """An MQTT message to publish."""

    topic: str
    payload: str
    retain: bool = False


class _MqttPublisher:
    """A blocking connection that publishes at QoS 1, and checks the reason code of each PUBACK.

    It uses MQTT 5, since earlier versions do not report that the broker's ACL refused a message. It uses
    paho directly, since aiomqtt discards those reason codes.
    """

    def __init__(
        self,
        settings: MqttOutput,
        home: Home,
        username: str | None,
        *,
        client_id: str,
        will_topic: str | None = None,
    ) -> None:
        self._address = (settings.broker, get_mqtt_port(settings.port, tls=settings.tls))
        self._condition = threading.Condition()
        # By packet identifier; None is the key of the CONNACK.
        self._reason_codes: dict[int | None, ReasonCode] = {}
        self.is_disconnected, self._max_inflight_count = False, _MAX_INFLIGHT_MESSAGES
        self._client = client = Client(
            CallbackAPIVersion.VERSION2, client_id, protocol=MQTTv5, reconnect_on_failure=False
        )
        client.connect_timeout = TIMEOUT_SECONDS
        client.on_connect = self._on_connect
        client.on_publish = lambda _client, _userdata, packet_id, reason_code, _properties: (
            self._record_acknowledgment(packet_id, reason_code)
        )
        client.on_disconnect = self._on_disconnect
        if username:
            client.username_pw_set(
                username, read_secret(settings.password, home) if settings.password else None
            )
        if settings.tls:
            client.tls_set_context(create_tls_context(settings, home))
        if will_topic:
            client.will_set(will_topic, _OFFLINE_PAYLOAD, qos=1, retain=True)
        self._connect_to_broker()

    def publish_messages(self, messages: Sequence[_Message]) -> None:
        """Returns when the broker has acknowledged all `messages`. Raises StillmeError if it does not."""
        inflight: deque[tuple[int, str]] = deque()
        for topic, payload, retain in messages:
            if len(inflight) >= self._max_inflight_count:
                self._wait_for_acknowledgment(*inflight.popleft())
            inflight.append((self._client.publish(topic, payload, 1, retain).mid, f"publishing to {topic}"))
        for packet_id, operation in inflight:
            self._wait_for_acknowledgment(packet_id, operation)

    def close(self) -> None:
        """Disconnects with the reason code that makes the broker publish the will message."""
        self._client.disconnect(ReasonCode(PacketTypes.DISCONNECT, "Disconnect with will message"))
        self._client.loop_stop()

    def _connect_to_broker(self) -> None:
        try:
            self._client.connect(*self._address, KEEPALIVE_SECONDS, clean_start=True)
        except (OSError, ValueError) as error:
            problem = f"cannot be reached: {getattr(error, 'strerror', None) or error}"
            raise create_broker_error(self._address, problem) from None
        if isinstance(connection := self._client.socket(), socket.socket):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._client.loop_start()
        try:
            self._wait_for_acknowledgment(None, "the login")
        except StillmeError:
            self.close()
            raise

    def _on_connect(
        self,
        _client: Client,
        _userdata: Any,
        _flags: Any,
        reason_code: ReasonCode,
        properties: Properties | None,
    ) -> None:
        # paho ignores the broker's Receive Maximum, and the broker disconnects a client that exceeds it.
        self._max_inflight_count = min(
            getattr(properties, "ReceiveMaximum", _MAX_INFLIGHT_MESSAGES), _MAX_INFLIGHT_MESSAGES
        )
        self._record_acknowledgment(None, reason_code)

    def _on_disconnect(self, *_arguments: Any) -> None:
        with self._condition:
            self.is_disconnected = True
            self._condition.notify_all()

    def _record_acknowledgment(self, packet_id: int | None, reason_code: ReasonCode) -> None:
        with self._condition:
            self._reason_codes[packet_id] = reason_code
            self._condition.notify_all()

    def _wait_for_acknowledgment(self, packet_id: int | None, operation: str) -> None:
        with self._condition:
            self._condition.wait_for(
                lambda: packet_id in self._reason_codes or self.is_disconnected, TIMEOUT_SECONDS
            )
            reason_code = self._reason_codes.pop(packet_id, None)
        if reason_code is None:
            failure = "closed the connection during" if self.is_disconnected else "did not acknowledge"
            raise create_broker_error(self._address, f"{failure} {operation}")
        if reason_code.is_failure:
            raise create_broker_error(self._address, f"refused {operation}: {reason_code}")


def _create_discovery_message(device_id: str, base_topic: str, origin: Origin) -> _Message:
    """Returns the retained message that registers this desktop as a device in Home Assistant."""
    configuration = {
        "device": {"identifiers": [device_id], "name": f"stillme: {origin.user} on {origin.host}"},
        "origin": {"name": "stillme", "sw_version": __version__},
        "state_topic": f"{base_topic}/state",
        "availability_topic": f"{base_topic}/availability",
        "components": {
            name: {**entity, "unique_id": f"{device_id}-{name}", "expire_after": _ENTITY_EXPIRY_SECONDS}
            for name, entity in _HOME_ASSISTANT_ENTITIES.items()
        },
    }
    return _Message(f"homeassistant/device/{device_id}/config", encode_json_line(configuration), retain=True)


class MqttSender(Sender):
    """Publishes to the `events`, `state` and `availability` topics of this host and user."""

    def __init__(self, settings: MqttOutput, origin: Origin) -> None:
        self._settings, self._origin, self._render_event = settings, origin, get_renderer(settings.format)
        self._topic = f"{settings.topic}/{escape_topic_level(origin.host)}/{escape_topic_level(origin.user)}"
        self._username = settings.username or (escape_topic_level(origin.host) if settings.password else None)
        # A stable id makes the broker publish a stale connection's `offline` will before the new `online`.
        self._client_id = f"stillme-{sha256(f'{self._topic} {settings.label}'.encode()).hexdigest()[:15]}"
        self._discovery_messages = (
            [_create_discovery_message(self._client_id, self._topic, origin)]
            if settings.home_assistant
            else []
        )
        self._last_overview: Overview | None = None
        self._publisher: _MqttPublisher | None = None

    def open(self) -> None:
        if not self._publisher or self._publisher.is_disconnected:
            self.close()
            self._open_publisher()

    def send(self, events: Sequence[Event]) -> Iterator[Event]:
        messages = []
        for event in events:
            messages.append(_Message(f"{self._topic}/events", self._render_event(event) or ""))
            # Score events have no overview, but a new subscriber receives only the retained message.
            self._last_overview = event.overview or self._last_overview
            state_payload = render_native(replace(event, overview=self._last_overview))
            messages.append(_Message(f"{self._topic}/state", state_payload, retain=True))
        (self._publisher or self._open_publisher()).publish_messages(messages)
        yield events[-1]

    def test(self, event: Event) -> str:
        # With the daemon's client id, the broker would disconnect the daemon.
        client_id = create_random_client_id()
        with closing(
            _MqttPublisher(self._settings, self._origin.home, self._username, client_id=client_id)
        ) as publisher:
            message = _Message(f"{self._topic}/events", self._render_event(event) or "")
            publisher.publish_messages([message, *self._discovery_messages])
        return f"accepted by the broker on {self._topic}/events"

    def close(self) -> None:
        if self._publisher:
            self._publisher.close()
        self._publisher = None

    def _open_publisher(self) -> _MqttPublisher:
        """Connects with an `offline` will, then publishes `online` and the discovery message."""
        availability_topic = f"{self._topic}/availability"
        self._publisher = _MqttPublisher(
            self._settings,
            self._origin.home,
            self._username,
            client_id=self._client_id,
            will_topic=availability_topic,
        )
        self._publisher.publish_messages(
            [_Message(availability_topic, ONLINE_PAYLOAD, retain=True), *self._discovery_messages]
        )
        return self._publisher


create = MqttSender
