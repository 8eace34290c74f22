"""Helpers for testing the dashboard in a real browser."""

import os
import threading
import time
from pathlib import Path

import numpy as np
import soundfile
from playwright.sync_api import expect

from harness import WAIT_TIMEOUT_SECONDS

__all__ = [
    "HTML_INJECTION",
    "click_button",
    "expect",
    "get_dashboard_url",
    "save_screenshot",
    "start_audio_playback",
    "write_on_pad",
]

expect.set_options(timeout=1000 * WAIT_TIMEOUT_SECONDS)
HTML_INJECTION = "<img src=x onerror=alert(1)>"
# By whether the pen was down at the previous sample, and whether it is down at this one.
_POINTER_EVENT_TYPES = {
    (False, True): "mousePressed",
    (True, False): "mouseReleased",
    (True, True): "mouseMoved",
}


def click_button(container, name):
    container.get_by_role("button", name=name).click()


def save_screenshot(page, name):
    """Saves a screenshot for visual inspection, if STILLME_SCREENSHOTS names a directory."""
    if directory := os.environ.get("STILLME_SCREENSHOTS"):
        page.screenshot(path=Path(directory, f"{name}.png"), full_page=True)


def get_dashboard_url(stillme):
    return stillme("dashboard", "--print-url").out.strip()


def write_on_pad(page, samples):
    """Replays pen `samples` on the pad in real time, scaled to fit it."""
    page.locator("#pad").scroll_into_view_if_needed()
    box, devtools = page.locator("#pad").bounding_box(), page.context.new_cdp_session(page)
    positions = np.array([(sample.x, sample.y) for sample in samples])
    scale = min((box["width"] - 20, box["height"] - 20) / np.ptp(positions, axis=0))
    positions = (positions - positions.min(axis=0)) * scale
    start_time, was_down = time.time(), False
    for sample, (x, y) in zip(samples, positions.tolist(), strict=True):
        time.sleep(max(0, start_time + sample.t - time.time()))
        point = {
            "x": box["x"] + 10 + x,
            "y": box["y"] + 10 + y,
            "timestamp": start_time + sample.t,
            "force": sample.pressure * sample.down,
        }
        pen = {"pointerType": "pen", "button": "left", "buttons": int(sample.down), "tiltX": 20, "tiltY": 15}
        if event_type := _POINTER_EVENT_TYPES.get((was_down, sample.down)):
            devtools.send("Input.dispatchMouseEvent", {"type": event_type, **point, **pen})
        was_down = sample.down
    devtools.send("Input.dispatchMouseEvent", {"type": "mouseReleased", **point, **pen, "buttons": 0})


def start_audio_playback(sound_server, blocks, path):
    """Writes the audio `blocks` to `path`, and returns the thread that plays them into the microphone."""
    soundfile.write(path, np.frombuffer(b"".join(block.pcm for block in blocks), "<i2"), 16_000)
    playback_thread = threading.Thread(target=sound_server.play_file, args=[path])
    playback_thread.start()
    return playback_thread
