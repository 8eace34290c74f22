# stillme's settings. Every line is optional and shows its default: remove the "# " to change one.
# `stillme config check` tests this file, and `stillme config show` prints the effective settings.

# The minimum level logged to standard error: debug, info, warning or error. No level logs samples.
# log_level: info

trust:
  # The alarm sensitivity: relaxed, balanced or strict. docs/accuracy.md has the error rates of each.
  # sensitivity: balanced

  # Whether signatures adapt to the owner, using input from long intervals in the `trusted` state.
  # adapt: true

  # After this many seconds without evidence, `trusted` and `suspect` become `unknown`.
  # unknown_after_seconds: 120

  # Whether two minutes of use after an absence, with no evidence for the owner, become `suspect`: always,
  # never, or auto (only while keyboard and mouse are both enrolled and working).
  # unvouched_use: auto

models:
  # A bundle from `stillme train` to use instead of the shipped one. The path is relative to this file.
  # A stored signature keeps working with its own model while one for the new model is learned.
  # keystroke: null
  # mouse: null
  # gait: null
  # voice: null
  # pen: null
  # spoken_handwriting: null

phone:
  # By default, stillme runs a private broker for the phones that you add with `stillme pair`.
  # To use your own MQTT broker instead, set its host name or address.
  # broker: null

  # The default port is 8883 with TLS and 1883 without. Only the owner's phone may publish to the topic.
  # port: null
  # topic: stillme/phones/#

  # The broker's certificate is verified against ca_file or, if that is unset, the system's CAs.
  # tls: true
  # ca_file: null

  # Log in with a password, a client certificate, or both. Paths are relative to this file.
  # username: null
  # password_file: null
  # certificate_file: null
  # key_file: null

microphone:
  # The device name, or a unique substring of it; the error for an unknown name lists the devices. If unset,
  # the system's default microphone, unless that is Bluetooth. A speaker monitor needs its full name.
  # device: null

keyboard:
  # The Linux backend, for the mouse too: pynput (X11), evdev (input devices) or auto (evdev on Wayland).
  # source: auto

screen_lock:
  # On Linux, the process name of a locker that stillme does not know. It must run only while the screen
  # is locked, and exit only after checking the password.
  # locker: null

actions:
  # Show a desktop notification at a takeover. The notification that protection has stopped is always shown.
  # Locking is enabled and disabled with `stillme arm` and `stillme disarm`.
  # notify: true

  # While armed, also lock when your phone detects you walking away and the computer has been idle for 10 s.
  # lock_when_walking_away: false

  # While armed, also lock when use with no evidence for the owner becomes `suspect` (see unvouched_use).
  # lock_on_unvouched_use: false

  # Programs to run on entering a state, with no shell and the event on standard input. For example:
  #     - {command: [~/bin/alert, --loud], states: [suspect, untrusted], timeout_seconds: 10}
  # hooks: []

history:
  # The retention period. Events are deleted about a day after it ends. At most 500,000 are kept.
  # keep_days: 30

identity:
  # The host name and user name in events. If unset, the system's names are used.
  # host: null
  # user: null

# Additional event destinations: files, journald, syslog, webhooks, CAEP, MQTT or Prometheus. docs/outputs.md
# has every setting, and `stillme outputs test` tests them. For example:
#     - {type: file, path: events.jsonl, format: ocsf}
# outputs: []
