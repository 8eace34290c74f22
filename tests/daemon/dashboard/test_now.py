"""The Now view, its controls and the demo, tested in Chromium."""

import re
import threading

from browsing import click_button, expect, get_dashboard_url, save_screenshot
from harness import wait_until


def test_page_shows_takeover_refused_commands_and_daemon_disconnection(
    stillme, x_server, desktop, enrolled, intruder, page
):
    daemon, watcher = stillme.start_daemon(), stillme.start_watcher()
    page.goto(get_dashboard_url(stillme))
    page.get_by_role("button", name="Pause").press("Enter")
    expect(page.locator("#state")).to_have_text("Paused")
    page.get_by_role("button", name="Resume").press("Enter")
    watcher.expect_event(modality="keystroke", health="up")

    typing_thread = threading.Thread(target=x_server.type_keys, args=[intruder.type_keys(126), 6])
    typing_thread.start()
    watcher.expect_event(kind="state", state="untrusted")
    expect(page.locator("#state")).to_have_text("Untrusted")
    typing_thread.join()
    page.reload()
    expect(page.locator("#state-description")).to_contain_text("someone else is here")
    expect(page.locator("#alarm-evidence")).to_contain_text(re.compile(r"Typing.[\d.]+ against the owner"))
    save_screenshot(page, "alarm")
    page.get_by_role("button", name="Pause").click()
    expect(page.locator("#error")).to_contain_text("refused while the state is untrusted")
    page.get_by_role("link", name="Enroll").click()
    for modality, button_name in (("keystroke", "Enroll again"), ("pen", "I agree")):
        page.locator(f"#sensor-{modality}").get_by_role("button", name=button_name).click()
        expect(page.locator("#error")).to_contain_text("refused while the state is untrusted")
    page.get_by_role("link", name="History").click()
    expect(page.locator("#alarms")).to_contain_text("someone else is here")
    expect(page.locator("#alarms")).to_contain_text("Not locked, since stillme was not armed. Not ended.")
    expect(page.locator("svg .bar.negative")).to_have_count(1)
    page.locator("summary").click()
    stillme("pause")
    expect(page.locator("details[open]")).to_contain_text(re.compile("(Refused.*){4}"))
    save_screenshot(page, "history")

    page.get_by_role("link", name="Now").click()
    for operation in ("pausing", "enrolling", "giving consent"):
        expect(page.locator("#changes")).to_contain_text(f"Refused while untrusted: {operation}")
    desktop.give_password()
    page.get_by_role("button", name="Pause").click()
    expect(page.locator("#error")).not_to_contain_text("stillme confirm")
    save_screenshot(page, "refused")
    page.get_by_role("button", name="Confirm that it is you").click()
    expect(page.locator("#state")).to_have_text("Paused")
    expect(page.locator(".banner")).to_have_count(0)

    daemon.process.kill()
    expect(page.locator("#state")).to_have_text("Not connected")
    expect(page.locator("#disconnected")).to_be_visible()
    save_screenshot(page, "disconnected")


def test_readiness_lock_test_arming_and_guest_mode_work_with_eight_tabs_open(
    stillme, keyboard, desktop, enrolled, page
):
    stillme.start_daemon()
    for tab in (*(page.context.new_page() for _ in range(7)), page):
        tab.goto(get_dashboard_url(stillme))
        expect(tab.locator("#readiness")).to_contain_text("Do not arm yet")
    expect(page.locator("#readiness")).to_contain_text("any keyboard; no mouse yet.")

    click_button(page, "Test the lock")
    click_button(page, "Lock now")
    wait_until(desktop.count_lock_requests)
    desktop.set_locked(True)
    expect(page.locator("#lock-test .pass")).to_have_count(2)
    desktop.unlock()
    expect(page.locator("#lock-test .pass")).to_have_count(3)
    expect(page.locator("#readiness")).not_to_contain_text("not been tested")

    click_button(page, "Arm the lock")
    expect(page.locator("#dialog")).to_contain_text("on 0 of 5 days")
    save_screenshot(page, "not-ready")
    assert not stillme.get_status()["armed"]
    click_button(page, "Arm anyway")
    wait_until(lambda: stillme.get_status()["armed"])

    page.get_by_label("Guest mode").select_option("1 hour")
    click_button(page.locator("#guest"), "End guest mode")
    expect(page.locator("#guest")).to_have_count(0)
    page.set_viewport_size({"width": 320, "height": 600})
    for view in ("History", "Enroll", "Challenge", "Now"):
        page.get_by_role("link", name=view, exact=True).click()
        expect(page.get_by_role("region", name=view)).to_be_visible()
        save_screenshot(page, f"narrow-{view.lower()}")
        assert page.evaluate("() => document.documentElement.scrollWidth") <= 320


def test_confirming_a_false_alarm_starts_enrollment(stillme, keyboard, desktop, enrolled, intruder, page):
    stillme.start_daemon()
    stillme("arm")
    page.goto(get_dashboard_url(stillme))
    watcher = stillme.start_watcher()
    keyboard.type(intruder.type_keys(250))
    wait_until(desktop.count_lock_requests)
    desktop.set_locked(True)
    watcher.expect_event(action="lock")
    desktop.unlock()
    click_button(page.locator("#question"), "Yes, learn from me")
    expect(page.locator("#typing-box")).to_be_focused()
    expect(page.locator("#question")).to_have_count(0)
    page.get_by_role("link", name="History").click()
    expect(page.locator("summary")).to_contain_text("The screen was locked. Ended after")


def test_demo_is_labeled_supports_pause_and_replay_and_fits_a_narrow_viewport(stillme, home, page):
    demo_process = stillme.start("demo", "--dashboard", "--print-url")
    page.clock.install()
    page.goto(demo_process.expect_line("http://").strip())
    expect(page.locator("#demo-controls")).to_contain_text("Simulated people, real models. Scene 1 of")
    click_button(page, "Pause the demo")
    page.clock.run_for(60_000)
    expect(page.locator("#demo-controls")).to_contain_text("Scene 1 of")
    page.get_by_role("button", name="Play", exact=True).click()
    page.clock.run_for(120_000)
    expect(page.locator("#changes")).to_contain_text("Challenge fail")
    expect(page.locator("#state")).to_have_text("Untrusted")
    save_screenshot(page, "demo")
    page.set_viewport_size({"width": 320, "height": 700})
    page.emulate_media(color_scheme="dark")
    for view in ("History", "Enroll", "Challenge", "Now"):
        page.get_by_role("link", name=view, exact=True).click()
        expect(page.get_by_role("region", name=view)).to_be_visible()
        save_screenshot(page, f"phone-{view.lower()}")
        assert page.evaluate("() => document.documentElement.scrollWidth") <= 320
    click_button(page, "Replay")
    expect(page.locator("#state")).to_have_text("Learning")
    assert demo_process.stop() == 0
    assert not home.exists()
