"""Tests the MQTT client against a real Mosquitto."""

import asyncio
import signal
from itertools import count
from types import SimpleNamespace

import psutil
import pytest
from aiomqtt import Message

from receivers import Mosquitto
from stillme.collectors import clock
from stillme.collectors.phone.collector import (
    MAX_QUEUED_BYTES,
    MAX_QUEUED_MESSAGES,
    BrokerLogin,
    MessageQueue,
    receive_messages,
)
from stillme.collectors.phone.receiver import Receiver
from stillme.models.core.errors import StillmeError


@pytest.fixture
def broker(tmp_path):
    with Mosquitto(tmp_path, "allow_anonymous true", "allow_zero_length_clientid false") as broker:
        yield broker


def start_subscriber(port, host="127.0.0.1"):
    """Returns the subscriber's task, and an event that is set once it has subscribed."""
    subscribed = asyncio.Event()
    receiver = Receiver(SimpleNamespace(report=lambda *_, **_options: subscribed.set()))
    login = BrokerLogin(host, port, None, None)
    return asyncio.create_task(receive_messages(login, "imu", receiver, lambda: True)), subscribed


def count_connections(port):
    return sum(entry.raddr[1:] == (port,) for entry in psutil.Process().net_connections("tcp"))


async def wait_until(condition):
    async with asyncio.timeout(40):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


def test_two_subscribers_share_a_broker_that_requires_a_client_identifier(broker):
    async def run_scenario():
        for _ in range(2):
            _, subscribed = start_subscriber(broker.port)
            await wait_until(subscribed.is_set)
        assert count_connections(broker.port) == 2

    asyncio.run(run_scenario())


def test_cancellation_while_connecting_leaks_no_connection(broker):
    async def run_scenario():
        broker.process.send_signal(signal.SIGSTOP)
        task, _ = start_subscriber(broker.port)
        await wait_until(lambda: count_connections(broker.port))
        task.cancel()
        await asyncio.wait([task])
        broker.process.send_signal(signal.SIGCONT)
        await wait_until(lambda: not count_connections(broker.port))

    asyncio.run(run_scenario())


def test_cancellation_is_immediate_and_survives_a_lost_broker(broker):
    async def run_scenario():
        task, subscribed = start_subscriber(broker.port)
        await wait_until(subscribed.is_set)
        task.cancel()
        broker.process.kill()
        broker.process.wait()
        await asyncio.sleep(0)
        assert task.cancelled()

    asyncio.run(run_scenario())


def test_an_invalid_host_is_a_connection_error():
    async def run_scenario():
        await start_subscriber(1883, host="")[0]

    with pytest.raises(StillmeError, match="no connection to the broker"):
        asyncio.run(run_scenario())


@pytest.mark.parametrize(
    ("size_bytes", "capacity"), [(1, MAX_QUEUED_MESSAGES), (2**20, MAX_QUEUED_BYTES // 2**20)]
)
def test_the_queue_bounds_messages_and_bytes_and_counts_the_excess(monkeypatch, size_bytes, capacity):
    # The clock advances enough to refill the token bucket for every message.
    monkeypatch.setattr(clock, "now", count(step=60).__next__)
    drops = []
    queue = MessageQueue(lambda: drops.append(None))
    for _ in range(capacity + 3):
        queue.put_nowait(Message("t", bytes(size_bytes - 1), 0, False, 0, None))
    assert (queue.qsize(), len(drops)) == (capacity, 3)


@pytest.mark.parametrize(
    ("size_bytes", "burst_count", "count_in_10_seconds"), [(100, 65_536, 20_480), (920_000, 18, 5)]
)
def test_the_queue_accepts_a_burst_and_then_the_sustained_rate(
    monkeypatch, size_bytes, burst_count, count_in_10_seconds
):
    now, drops = 0, []
    monkeypatch.setattr(clock, "now", lambda: now)
    queue, message = (
        MessageQueue(lambda: drops.append(None)),
        Message("t", bytes(size_bytes), 0, False, 0, None),
    )

    def count_accepted_messages():
        accepted_count = 0
        queue.put_nowait(message)
        while not queue.empty():
            accepted_count += 1
            queue.put_nowait(queue.get_nowait())
        return accepted_count

    assert count_accepted_messages() == burst_count
    now += 10
    assert count_accepted_messages() == count_in_10_seconds
    now += 10_000
    assert (count_accepted_messages(), len(drops)) == (burst_count, 3)
