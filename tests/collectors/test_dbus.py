"""Races between a D-Bus reply and a timeout or cancellation, as on a busy machine."""

import asyncio
import time
from contextlib import suppress

import pytest
from jeepney import message_bus

from stillme.collectors.dbus import connect_bus


def test_a_reply_that_coincides_with_the_timeout_does_not_break_later_calls(desktop):
    async def list_names_after_timeout(iteration_count):
        async with connect_bus("SESSION", "test") as bus:
            call_task = asyncio.create_task(bus.call(message_bus.GetId(), 0.01))
            for _ in range(iteration_count):
                await asyncio.sleep(0)
            time.sleep(0.03)  # noqa: ASYNC251
            with suppress(TimeoutError):
                await call_task
            return (await bus.call(message_bus.ListNames()))[0]

    for iteration_count in range(1, 5):
        assert "org.freedesktop.DBus" in asyncio.run(list_names_after_timeout(iteration_count))


def test_a_cancellation_is_not_lost_at_any_point_of_connecting_and_calling(desktop):
    async def receive_signals():
        async with connect_bus("SESSION", "test") as bus:
            await bus.call(message_bus.ListNames())
            while True:
                await bus.receive_signal()

    async def cancel_after_iterations(iteration_count):
        signal_task = asyncio.create_task(receive_signals())
        for _ in range(iteration_count):
            await asyncio.sleep(0)
            time.sleep(0.001)  # noqa: ASYNC251
        signal_task.cancel()
        await asyncio.wait([signal_task], timeout=5)
        signal_task.result()

    for iteration_count in range(30):
        with pytest.raises(asyncio.CancelledError):
            asyncio.run(cancel_after_iterations(iteration_count))
