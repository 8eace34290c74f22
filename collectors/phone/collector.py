"""Collects phones' motion by subscribing to the private MQTT broker, or to an external one."""

import asyncio
import logging
import secrets
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple, cast

from aiomqtt import Client, Message, MqttError

from ...config.paths import Home
from ...config.settings import PhoneSettings, Settings
from ...config.values import Secret, get_mqtt_port
from ...models.core.errors import StillmeError
from .. import clock
from ..collector import Sink
from ..credentials import create_tls_context, read_secret
from .broker import SUBSCRIBER_USERNAME, PrivateBroker, find_mosquitto
from .pairing import TOPIC_ROOT, read_paired_phones
from .payloads import MAX_MESSAGE_BYTES
from .receiver import Receiver

# Sensor Logger sends about 250 KB/s with four sensors at 400 Hz.
MAX_BYTES_PER_SECOND = 2**19
# This allows at most 2,048 messages a second. SensorSpot sends 1,600 with four sensors at 400 Hz.
MIN_MESSAGE_COST_BYTES = 256
# For catching up after a gap: about 6 minutes of Sensor Logger's three sensors at 100 Hz.
MAX_BURST_BYTES = 16 * 2**20
MAX_QUEUED_MESSAGES, MAX_QUEUED_BYTES = 20_000, MAX_BURST_BYTES

PAIRING_POLL_SECONDS = 1
HEALTH_INTERVAL_SECONDS = 0.5
KEEPALIVE_SECONDS, RESPONSE_TIMEOUT_SECONDS = 20, 10
# Processing single readings in batches uses less CPU than processing each on arrival.
BATCH_SECONDS = 0.1
SUBACK_FAILURE = 0x80

# The sensor's health reports a failed connection, so the client's log would repeat it at every retry.
_DISABLED_LOGGER = logging.Logger("aiomqtt", logging.CRITICAL)


class MessageQueue(asyncio.Queue[Message]):
    """Discards a message that exceeds a limit, without parsing it, and calls `on_drop` for it."""

    def __init__(self, on_drop: Callable[[], None]) -> None:
        super().__init__(MAX_QUEUED_MESSAGES)
        self._on_drop = on_drop
        self._queued_bytes = 0
        # A token bucket, in bytes.
        self._tokens: float = MAX_BURST_BYTES
        self._refill_time = clock.now()

    def put_nowait(self, item: Message) -> None:
        now, size_bytes = clock.now(), _get_message_size(item)
        self._tokens = min(self._tokens + (now - self._refill_time) * MAX_BYTES_PER_SECOND, MAX_BURST_BYTES)
        self._refill_time, cost = now, max(size_bytes, MIN_MESSAGE_COST_BYTES)
        if (
            len(item.payload) > MAX_MESSAGE_BYTES
            or cost > self._tokens
            or self.full()
            or self._queued_bytes + size_bytes > MAX_QUEUED_BYTES
        ):
            self._on_drop()
            return
        self._tokens -= cost
        self._queued_bytes += size_bytes
        super().put_nowait(item)

    def get_nowait(self) -> Message:
        message = super().get_nowait()
        self._queued_bytes -= _get_message_size(message)
        return message


def _get_message_size(message: Message) -> int:
    return len(message.topic.value) + len(message.payload)


class BrokerLogin(NamedTuple):
    host: str
    port: int
    username: str | None
    password: str | None
    tls: ssl.SSLContext | None = None


async def receive_messages(
    login: BrokerLogin, topic: str, receiver: Receiver, should_continue: Callable[[], bool]
) -> None:
    """Runs one connection until `should_continue` returns False. Raises StillmeError if it fails."""
    queue = MessageQueue(receiver.count_dropped_message)
    # A reused client ignores a refused login, so each attempt has a new one.
    client = Client(
        login.host,
        login.port,
        username=login.username or None,
        password=login.password,
        tls_context=login.tls,
        # Unique, since `record` subscribes beside the daemon. Every broker accepts 23 letters and digits.
        identifier=f"stillme{secrets.token_hex(8)}",
        keepalive=KEEPALIVE_SECONDS,
        timeout=RESPONSE_TIMEOUT_SECONDS,
        logger=_DISABLED_LOGGER,
        queue_type=cast(type[asyncio.Queue[Message]], lambda maxsize: queue),
    )
    try:
        async with _connect_client(client):
            (reason_code,) = await client.subscribe(topic)
            if not reason_code < SUBACK_FAILURE:
                raise MqttError(f"the subscription to {topic} was rejected")
            await _process_messages(client, queue, receiver, should_continue)
    except MqttError as error:
        raise StillmeError(f"no connection to the broker at {login.host}: {error}") from None


async def _process_messages(
    client: Client, queue: MessageQueue, receiver: Receiver, should_continue: Callable[[], bool]
) -> None:
    next_health_time = clock.now()
    while True:
        if clock.now() >= next_health_time:
            if not should_continue():
                return
            await receiver.update_health(clock.now())
            next_health_time = clock.now() + HEALTH_INTERVAL_SECONDS
        if queue.empty():
            await asyncio.sleep(BATCH_SECONDS)
        if message := await _get_message(client, queue):
            await receiver.receive_message(
                message.topic.value, message.payload, is_retained=message.retain, now=clock.now()
            )


async def _get_message(client: Client, queue: MessageQueue) -> Message | None:
    """Returns the next message, or None after HEALTH_INTERVAL_SECONDS. Raises MqttError on disconnection."""
    if not queue.empty():
        return queue.get_nowait()
    # Not asyncio.timeout, which would discard a message that arrives together with the timeout.
    task = asyncio.create_task(anext(client.messages))
    try:
        await asyncio.wait([task], timeout=HEALTH_INTERVAL_SECONDS)
        return task.result() if task.done() else None
    finally:
        task.cancel()


@asynccontextmanager
async def _connect_client(client: Client) -> AsyncIterator[None]:
    """Like `async with client`, but it always disconnects, and without awaiting.

    aiomqtt leaks a connection that fails or is cancelled while it opens. An error in its __aexit__
    replaces a CancelledError, which would restart a sensor that was switched off.
    """
    connect_task = asyncio.create_task(client.__aenter__(), name="phone-connect")

    def disconnect_client(_task: object = None) -> None:
        # asyncio logs an exception that is never retrieved.
        if not connect_task.cancelled():
            connect_task.exception()
        # Without these callbacks, paho sends DISCONNECT and closes the socket before it returns.
        paho_client = client._client
        paho_client.on_socket_register_write = paho_client.on_disconnect = None
        paho_client.disconnect()

    try:
        await asyncio.wait([connect_task])
        try:
            connect_task.result()
        except ValueError as error:
            # paho's error for an invalid host name.
            raise MqttError(str(error)) from None
        yield
    finally:
        if connect_task.done():
            disconnect_client()
        else:
            connect_task.add_done_callback(disconnect_client)


class PhoneCollector:
    """Collects IMU samples from phones over MQTT."""

    def __init__(
        self, settings: PhoneSettings, home: Home, should_join_broker: Callable[[], bool] = lambda: False
    ) -> None:
        """`should_join_broker` returns whether another process, the daemon, runs the private broker."""
        self._settings, self._home, self._should_join_broker = settings, home, should_join_broker
        self._receiver: Receiver | None = None

    def check(self) -> None:
        if not self._settings.broker:
            find_mosquitto()

    async def run(self, sink: Sink) -> None:
        self.check()
        receiver = self._receiver = self._receiver or Receiver(sink)
        if self._settings.broker:
            login = self._build_external_login(self._settings.broker)
            await receive_messages(login, self._settings.topic, receiver, lambda: True)
        else:
            while True:
                await self._serve_paired_phones(receiver, sink)

    async def _serve_paired_phones(self, receiver: Receiver, sink: Sink) -> None:
        """Receives messages from the private broker until the paired phones change.

        The broker is then restarted, which disconnects any unpaired phone.
        """
        phones = read_paired_phones(self._home)
        if not phones:
            sink.report("waiting", "no phone is paired: run `stillme pair`")
            await asyncio.sleep(PAIRING_POLL_SECONDS)
            return
        broker = PrivateBroker(self._home)
        open_broker = broker.join_broker if self._should_join_broker() else broker.run_broker
        async with open_broker(phones) as info:
            login = BrokerLogin("127.0.0.1", info.port, SUBSCRIBER_USERNAME, info.password)
            await receive_messages(
                login, f"{TOPIC_ROOT}/#", receiver, lambda: read_paired_phones(self._home) == phones
            )

    def _build_external_login(self, host: str) -> BrokerLogin:
        settings, password_file = self._settings, self._settings.password_file
        return BrokerLogin(
            host,
            get_mqtt_port(settings.port, tls=settings.tls),
            settings.username,
            read_secret(Secret(file=password_file), self._home) if password_file else None,
            create_tls_context(settings, self._home) if settings.tls else None,
        )


def create(settings: Settings, home: Home) -> PhoneCollector:
    return PhoneCollector(settings.phone, home)
