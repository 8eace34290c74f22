"""Updates a `HostRegistry` from the team's MQTT broker."""

import asyncio
import logging
import math
import socket
import time
from collections.abc import Generator
from typing import cast

from aiomqtt import Client, Message, MqttCodeError, MqttError, ProtocolVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from ...collectors.credentials import create_tls_context, read_secret
from ...config.outputs import MqttOutput
from ...config.paths import Home
from ...config.values import get_mqtt_port
from ...models.core.errors import StillmeError
from ..events.describe import escape_unprintable
from ..outputs.mqtt import KEEPALIVE_SECONDS, create_broker_error, create_random_client_id
from ..outputs.sender import TIMEOUT_SECONDS
from .registry import HostRegistry

# Holds both retained messages of 10,000 hosts, even if none of them has been processed yet.
MAX_QUEUED_MESSAGES = 25_000
_POLL_INTERVAL_SECONDS = 0.02
_SILENCE_CHECK_INTERVAL_SECONDS = 1.0
# Processing messages in batches avoids the task that aiomqtt's iterator creates for each message.
_BATCH_SECONDS = 0.01
# MQTT does not mark the last retained message, so they are considered complete after a gap this long.
_RETAINED_GAP_SECONDS = 1.0
_RECONNECT_DELAY_SECONDS = 1.0

log = logging.getLogger(__name__)
# `error_message` reports connection errors, so aiomqtt's log would repeat them at every retry.
_DISABLED_LOGGER = logging.Logger("aiomqtt", logging.CRITICAL)


class _MessageQueue(asyncio.Queue[Message]):
    """A bounded queue that records an overflow, which aiomqtt would only log."""

    has_overflowed = False

    def put_nowait(self, item: Message) -> None:
        self.has_overflowed |= self.full()
        super().put_nowait(item)


class FleetSubscription:
    """Passes the hosts' messages from the broker to a registry, and reconnects after an error."""

    def __init__(self, settings: MqttOutput, home: Home, registry: HostRegistry) -> None:
        self.error_message: str | None = None
        self._settings, self._home, self._registry = settings, home, registry
        self._address = (settings.broker, get_mqtt_port(settings.port, tls=settings.tls))
        # The same for every attempt, so that the broker closes a previous connection that is half-open.
        self._client_id = create_random_client_id()
        self._retained_deadline = math.inf
        self._should_reconnect = False

    def poll_updates(self) -> Generator[None]:
        """Updates the registry, and yields at short intervals so that the caller can read it.

        The first yield comes after all retained messages. Before it, a connection error or a queue overflow
        raises StillmeError, since hosts would be missing. After it, either one sets `error_message` until
        the next successful connection, and the hosts become silent meanwhile.
        """
        # The loop runs only between yields, so the registry needs no lock. aiomqtt requires a selector loop.
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            task = runner.get_loop().create_task(self._run_reconnect_loop(), name="fleet-subscription")
            next_silence_check = 0.0
            while True:
                runner.run(asyncio.wait([task], timeout=_POLL_INTERVAL_SECONDS))
                if task.done():
                    task.result()
                if time.monotonic() >= next_silence_check:
                    self._registry.mark_silent_hosts(time.time())
                    next_silence_check = time.monotonic() + _SILENCE_CHECK_INTERVAL_SECONDS
                if time.monotonic() > self._retained_deadline:
                    self._should_reconnect = True
                    yield

    async def _run_reconnect_loop(self) -> None:
        while True:
            try:
                await self._run_connection()
            except StillmeError as error:
                # An error in aiomqtt's __aexit__ replaces a CancelledError.
                if (task := asyncio.current_task()) and task.cancelling():
                    return
                if not self._should_reconnect:
                    raise
                self._set_error_message(escape_unprintable(str(error)))
            await asyncio.sleep(_RECONNECT_DELAY_SECONDS)

    async def _run_connection(self) -> None:
        """Connects, subscribes and processes messages. Raises StillmeError when the connection ends."""
        queue = _MessageQueue(MAX_QUEUED_MESSAGES)
        is_connected = False
        try:
            # A reused client ignores a refused login, so each attempt has a new one.
            async with self._create_client(queue) as client, asyncio.TaskGroup() as tasks:
                is_connected = True
                # Concurrently, since the first topic's retained messages arrive before the second SUBACK.
                tasks.create_task(self._process_messages(client, queue), name="fleet-messages")
                await self._subscribe_to_hosts(client)
        # paho raises ValueError for an invalid host name.
        except* (StillmeError, MqttError, ValueError) as errors:
            error = errors.exceptions[0]
            if isinstance(error, StillmeError):
                raise error from None
            if is_connected:
                problem = f"stopped responding or closed the connection: {error.__cause__ or error}"
            elif isinstance(error, MqttCodeError):
                problem = f"refused the login: {error.rc}"
            elif isinstance(error.__context__, TimeoutError):
                # aiomqtt also reports a timeout if the broker disconnects before its CONNACK.
                problem = "did not respond; check the port, and whether it needs TLS or a client certificate"
            else:
                problem = f"cannot be reached: {error}"
            raise create_broker_error(self._address, problem) from None

    def _create_client(self, queue: _MessageQueue) -> Client:
        settings = self._settings
        # By default Mosquitto has 20 messages in flight, and drops those that do not fit in its queue.
        properties = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
        properties.ReceiveMaximum = 65_535
        return Client(
            *self._address,
            identifier=self._client_id,
            username=settings.username or None,
            password=read_secret(settings.password, self._home) if settings.password else None,
            tls_context=create_tls_context(settings, self._home) if settings.tls else None,
            protocol=ProtocolVersion.V5,
            properties=properties,
            keepalive=KEEPALIVE_SECONDS,
            timeout=TIMEOUT_SECONDS,
            socket_options=[(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)],
            logger=_DISABLED_LOGGER,
            queue_type=cast(type[asyncio.Queue[Message]], lambda maxsize: queue),
        )

    async def _subscribe_to_hosts(self, client: Client) -> None:
        # Availability first, so that an offline host's last state is never shown as its current state.
        for subtopic in ("availability", "state"):
            topic = f"{self._settings.topic}/+/+/{subtopic}"
            (reason_code,) = cast(list[ReasonCode], await client.subscribe(topic, qos=1))
            if reason_code.is_failure:
                raise create_broker_error(self._address, f"refused subscribing to {topic}: {reason_code}")
        if not self._should_reconnect:
            self._retained_deadline = time.monotonic() + _RETAINED_GAP_SECONDS
        self._set_error_message(None)

    async def _process_messages(self, client: Client, queue: _MessageQueue) -> None:
        async for message in client.messages:
            self._handle_message(message)
            await asyncio.sleep(_BATCH_SECONDS)
            while not queue.empty():
                self._handle_message(queue.get_nowait())
            if queue.has_overflowed:
                # Only a new subscription recovers the retained state of the affected hosts.
                raise StillmeError(
                    f"the queue of {queue.maxsize:,} incoming messages overflowed, so hosts may be missing; "
                    "select fewer hosts with --topic"
                )

    def _handle_message(self, message: Message) -> None:
        if message.retain and self._retained_deadline < math.inf:
            self._retained_deadline = time.monotonic() + _RETAINED_GAP_SECONDS
        self._registry.handle_message(
            message.topic.value, message.payload, is_retained=message.retain, now=time.time()
        )

    def _set_error_message(self, error_message: str | None) -> None:
        if error_message != self.error_message:
            log.warning("%s", error_message or "reconnected to the broker")
        self.error_message = error_message
