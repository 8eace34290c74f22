"""Consent, enrollment, pairing and the challenge, tested on the dashboard in Chromium."""

from browsing import (
    HTML_INJECTION,
    click_button,
    expect,
    get_dashboard_url,
    save_screenshot,
    start_audio_playback,
    write_on_pad,
)
from harness import wait_until
from phone import build_sensor_logger_messages, publish_messages
from receivers import find_free_port
from scenes import retime_keys
from stillme.collectors.simulated.subjects import Speaker, Walker, Writer


def test_challenge_restores_trust_after_voice_and_pen_enrollment(
    stillme, x_server, sound_server, desktop, enrolled, page, owner, tmp_path, monkeypatch
):
    writer, speaker = Writer(1, loops_per_second=4.8), Speaker(1, pitch_hz=115)
    monkeypatch.setenv("BROWSER", f"sh -c 'echo $0 >{tmp_path}/opened' %s")
    sound_server.add_microphone()
    stillme.start_daemon()
    page.goto(f"{get_dashboard_url(stillme)}#enrol")
    expect(page.locator("#sensor-voice")).to_contain_text("will listen to the microphone")
    save_screenshot(page, "enroll")
    for modality in ("voice", "pen"):
        page.locator(f"#sensor-{modality}").get_by_role("button", name="I agree").click()

    expect(page.locator("#sensor-voice")).to_contain_text("headset")
    page.locator("#sensor-voice").get_by_role("button", name="Enroll now").click()
    expect(page.locator("#prompt")).to_contain_text("The ferry left")
    playback_thread = start_audio_playback(
        sound_server, speaker.speak_sentences(16), tmp_path / "enrollment.wav"
    )
    wait_until(lambda: float(page.locator("#microphone-level").get_attribute("value")) > 0.3)
    playback_thread.join()
    page.locator("#finish").click()
    expect(page.locator("#sensor-voice")).to_contain_text("✓ Enrolled")

    page.locator("#sensor-pen").get_by_role("button", name="Enroll now").click()
    expect(page.locator("#pad")).to_be_visible()
    expect(page.locator("#prompt")).to_contain_text("The market opens")
    write_on_pad(page, writer.write_cursive(14)[::2])
    save_screenshot(page, "writing")
    has_ink_script = (
        "pad => pad.getContext('2d').getImageData(0, 0, pad.width, pad.height).data.some(Boolean)"
    )
    assert page.locator("#pad").evaluate(has_ink_script)
    click_button(page, "Clear")
    assert not page.locator("#pad").evaluate(has_ink_script)
    expect(page.locator("#prompt")).to_contain_text("Bring a warm jacket")
    page.locator("#finish").click()
    expect(page.locator("#sensor-pen")).to_contain_text("✓ Enrolled")

    x_server.type_keys(retime_keys(owner.type_keys(250), hold=lambda *_: 3), speed=50)
    expect(page.locator("#badge")).to_contain_text("Suspect")
    assert "Take the challenge" in wait_until(desktop.get_notifications)[0]
    desktop.click_notification(1)
    ticket_url = wait_until(lambda: "".join(path.read_text().strip() for path in tmp_path.glob("opened")))
    assert get_dashboard_url(stillme) not in ticket_url
    page.goto(ticket_url)
    assert page.url == f"{get_dashboard_url(stillme)}#challenge"
    assert page.request.get(ticket_url).status == 403
    page.locator("#start-challenge").click()
    expect(page.locator("#pad")).to_be_visible()
    playback_thread = start_audio_playback(
        sound_server, speaker.speak_sentences(17), tmp_path / "challenge.wav"
    )
    write_on_pad(page, writer.write_cursive(16)[::2])
    save_screenshot(page, "challenge")
    playback_thread.join()
    expect(page.locator("#result h2")).to_be_visible()
    save_screenshot(page, "challenge-result")
    assert "Passed" in page.locator("#result").inner_text()
    expect(page.locator("#result")).to_contain_text("Handwriting +")
    expect(page.locator("#badge")).to_contain_text("Trusted")

    page.get_by_role("link", name="Enroll").click()
    click_button(page.locator("#sensor-pen"), "Enroll again")
    expect(page.locator("#pad")).to_be_visible()
    page.get_by_role("link", name="Challenge").click()
    page.locator("#start-challenge").click()
    expect(page.locator("#dialog")).to_contain_text("would discard")
    expect(page.locator("#result")).to_have_count(0)
    assert stillme.get_status()["activity"]["kind"] == "enrol"
    click_button(page, "Discard it and start")
    wait_until(lambda: stillme.get_status()["activity"]["kind"] == "challenge")


def test_keystroke_enrollment_requires_enough_samples(stillme, keyboard, owner, page):
    def get_sample_count():
        return stillme.get_status()["sensors"]["keystroke"]["samples"]

    stillme.start_daemon()
    page.goto(f"{get_dashboard_url(stillme)}#enrol")
    for keystroke_count, expected_text in ((20, "nothing was changed"), (700, "Enrolled from")):
        page.locator("#sensor-keystroke").get_by_role("button", name="Enroll now").click()
        expect(page.locator("#typing-box")).to_be_focused()
        page.keyboard.type("a b\n")
        expect(page.locator("#typing-box")).to_have_value("a b\n")
        expected_count = get_sample_count() + 2 * keystroke_count
        keyboard.type(owner.type_keys(keystroke_count))
        wait_until(lambda expected_count=expected_count: get_sample_count() == expected_count)
        expect(page.locator("#sensor-keystroke progress")).to_have_count(1)
        page.locator("#finish").click()
        expect(page.locator("#result")).to_contain_text(expected_text)
    expect(page.locator("#sensor-keystroke")).to_contain_text("✓ Enrolled")
    click_button(page, "Forget")
    click_button(page, "Delete it")
    expect(page.locator("#sensor-keystroke")).to_contain_text("not enrolled yet")


def test_paired_phone_reports_step_progress_and_can_be_unpaired(stillme, page):
    stillme.start_daemon("gait")
    page.goto(f"{get_dashboard_url(stillme)}#enrol")
    page.get_by_label("Listen on").fill("127.0.0.1")
    page.get_by_label("Port").fill(str(port := find_free_port()))
    page.get_by_label("Port").press("Enter")
    expect(page.get_by_alt_text("QR code")).to_be_visible()
    expect(page.locator("#sensor-gait")).to_contain_text("Connected, no data")
    mqtt_settings = {
        name: page.locator(f"#paired-{name}").inner_text()
        for name in ("username", "password", "topic", "certificate")
    }
    publish_messages(
        mqtt_settings | {"port": port, "tls": True},
        build_sensor_logger_messages(Walker(0).walk_steps(26)),
        topic=f"{mqtt_settings['topic']}/{HTML_INJECTION}",
    )
    expect(page.locator("#sensor-gait")).to_contain_text("24 of 300 steps")
    expect(page.locator("#sensor-gait")).to_contain_text(HTML_INJECTION)
    save_screenshot(page, "pairing")
    expect(page.locator("#phones")).to_contain_text(f"127.0.0.1:{port}, with TLS")
    click_button(page, "Unpair")
    expect(page.locator("#phones")).to_contain_text("No phone is paired")
    expect(page.get_by_alt_text("QR code")).to_have_count(0)


def test_dashboard_starts_without_enabled_sensors_and_records_consent(stillme, keyboard, page):
    dashboard_process = stillme.start("dashboard", "--print-url")
    page.goto(dashboard_process.expect_line("http://").strip())
    expect(page.locator("#state-description")).to_have_text("No sensor is on, so nothing is being learned.")
    page.get_by_role("link", name="Turn a sensor on").click()
    click_button(page.locator("#sensor-keystroke"), "I agree")
    page.get_by_role("link", name="Now").click()
    expect(page.locator("#state-description")).to_contain_text("Work as usual")
    stillme("sensors", "enable", "gait", "--yes")
    stillme("sensors", "disable", "keystroke")
    expect(page.locator("#state-description")).to_contain_text("the keyboard sensor is off")
    assert dashboard_process.stop() == 0
