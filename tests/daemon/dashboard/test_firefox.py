"""The dashboard and the report in Firefox. Uses Marionette, since Playwright drives only its own build."""

import shutil
import subprocess

import pytest
from marionette_driver import By
from marionette_driver.marionette import Marionette

from browsing import get_dashboard_url
from harness import WAIT_TIMEOUT_SECONDS, wait_until, write_recording
from receivers import find_free_port


class FirefoxPage:
    def __init__(self, driver):
        self.driver = driver

    def wait_for_text(self, text):
        return wait_until(lambda: text in self.driver.execute_script("return document.body.innerText"))

    def click_element(self, label):
        self.driver.find_element(By.XPATH, f'//*[self::a or self::button][.="{label}"]').click()


@pytest.fixture
def firefox(tmp_path):
    (profile_directory := tmp_path / "profile").mkdir()
    # With DNS disabled, Firefox can reach only the dashboard.
    preferences = {"marionette.port": (port := find_free_port()), "network.dns.disabled": "true"}
    (profile_directory / "user.js").write_text(
        "".join(f'user_pref("{name}", {value});\n' for name, value in preferences.items())
    )
    executable = shutil.which("firefox-esr") or "firefox"
    command = [executable, "--headless", "--marionette", "--no-remote", "--profile", profile_directory]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            driver = Marionette("127.0.0.1", port)
            driver.start_session({"timeouts": {"implicit": 1000 * WAIT_TIMEOUT_SECONDS}})
            yield FirefoxPage(driver)
            driver.delete_session()
        finally:
            process.terminate()


def test_all_views_and_the_replay_report_work_in_firefox(
    stillme, keyboard, enrolled, owner, intruder, firefox, tmp_path
):
    stillme.start_daemon()
    firefox.driver.navigate(get_dashboard_url(stillme))
    firefox.wait_for_text("Do not arm yet")
    firefox.click_element("Enroll")
    firefox.click_element("Enroll again")
    firefox.driver.find_element(By.ID, "typing-box").send_keys("a b ")
    assert stillme.get_status()["activity"]["result"] is None
    firefox.click_element("Cancel")
    firefox.wait_for_text("Stopped")
    firefox.click_element("Challenge")
    firefox.wait_for_text("Enroll your pen and voice first")

    keyboard.type(intruder.type_keys(250))
    firefox.click_element("Now")
    firefox.wait_for_text("The evidence that raised the alarm")
    firefox.click_element("Pause")
    firefox.wait_for_text("Confirm that it is you")
    firefox.click_element("History")
    firefox.wait_for_text("Not locked, since stillme was not armed")

    recording = write_recording(
        tmp_path / "takeover", owner.type_keys(300) + intruder.type_keys(200, start=100)
    )
    stillme("replay", recording, "--report", tmp_path / "report.html")
    firefox.driver.navigate((tmp_path / "report.html").as_uri())
    firefox.wait_for_text("someone else is here")
