import asyncio

import pytest

from stillme.collectors.supervisor import Supervisor


def test_a_crashing_collector_is_restarted_without_logging_the_error_message(caplog):
    # Split, since the logged traceback quotes source lines.
    typed_text = "sec" + "ret"

    class CrashingCollector:
        run_count = 0

        async def run(self, _sink):
            self.run_count += 1
            if self.run_count == 2:
                raise asyncio.CancelledError
            raise ValueError(typed_text)

    reports = []
    caplog.set_level("DEBUG", "stillme")
    supervisor = Supervisor(
        "toy", CrashingCollector(), print, lambda sensor: reports.append((sensor.health, sensor.detail))
    )
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(supervisor.run())
    assert reports == [("down", "crashed with ValueError")]
    assert "toy crashed" in caplog.text
    assert typed_text not in caplog.text
