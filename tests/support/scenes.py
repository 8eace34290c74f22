"""Builds input from recorded typing, and runs it through a pipeline."""

from copy import copy, deepcopy
from functools import cache

from msgspec.structs import replace

from stillme.collectors.readers.key_logs import create_key_events
from stillme.config.settings import TrustSettings
from stillme.daemon.engine.enrollment import enroll_from_recordings
from stillme.daemon.engine.pipeline import Pipeline, SignatureUpdate
from stillme.daemon.engine.signature import Signature
from stillme.daemon.events.event import Event
from stillme.daemon.offline.takeover.harness import CachedModel, split_keystrokes
from stillme.models.core import registry
from stillme.models.core.samples import Key, concatenate_streams
from stillme.models.scoring.bundle import read_bundle
from stillme.models.scoring.model import Model


def slice_keystrokes(keys, start, count):
    return split_keystrokes(split_keystrokes(keys, start)[1], count)[0]


def concatenate_samples(*parts, gap_seconds=0.3):
    return list(concatenate_streams(parts, gap_seconds))


def merge_samples(*parts):
    return sorted(
        (sample for part in parts for sample in concatenate_streams([part])), key=lambda sample: sample.t
    )


def list_keystrokes(keys):
    """Returns (code, press, release) tuples in milliseconds."""
    press_times, keystrokes = {}, []
    for key in keys:
        if key.down:
            press_times[key.code] = key.t
        elif key.code in press_times:
            keystrokes.append((key.code, 1000 * press_times.pop(key.code), 1000 * key.t))
    return sorted(keystrokes, key=lambda keystroke: keystroke[1])


def replace_keys(keys, codes):
    """Returns the same timing on other keys."""
    return create_key_events(
        (codes[index % len(codes)], press, release)
        for index, (_, press, release) in enumerate(list_keystrokes(keys))
    )


def retime_keys(keys, gap=lambda _index, gap: gap, hold=lambda _index, hold: hold):
    keystrokes, original, press_time = [], list_keystrokes(keys), 0
    for index, (code, press, release) in enumerate(original):
        press_time += gap(index, press - original[max(index - 1, 0)][1])
        keystrokes.append((code, press_time, press_time + hold(index, release - press)))
    return create_key_events(keystrokes)


@cache
def _load_model(name):
    """Keystroke embeddings are cached, since tests share much of their input."""
    model = Model(read_bundle(name))
    return CachedModel(model) if name == "keystroke" else model


def create_blank_signature(name):
    return Signature(registry.get_modality(name), _load_model(name))


def enroll_signatures(*recordings, create_blank=create_blank_signature):
    enrollers = enroll_from_recordings(recordings, create_blank)
    for enroller in enrollers:
        enroller.complete()
    return [enroller.signature for enroller in enrollers]


def enroll_signature(*recordings):
    (signature,) = enroll_signatures(*recordings)
    return signature


def list_recent_embeddings(signature):
    return [window for profile in signature.profiles for window in profile.recent_embeddings]


class PipelineHarness:
    def __init__(self, *signatures, migration_targets=(), **settings):
        self.events, self.updated_signatures = [], []
        self.signatures = list(map(copy, signatures))
        self.pipeline = Pipeline(TrustSettings(**settings))
        self.record(self.pipeline.set_signatures(self.signatures, migration_targets))
        self.now = 0.0

    @property
    def state(self):
        return self.pipeline.filter.state

    @property
    def state_events(self):
        return [event for event in self.events if event.kind == "state"]

    @property
    def has_alarmed(self):
        return any(event.state in ("suspect", "untrusted") for event in self.events)

    def record(self, outputs):
        for output in outputs:
            if isinstance(output, Event):
                self.events.append(output)
            elif isinstance(output, SignatureUpdate):
                self.updated_signatures.append(output.signature)

    def fork(self):
        """Returns an independent copy. The models hold no state, so they are shared."""
        shared = {
            id(part): part for signature in self.signatures for part in (signature.model, signature.modality)
        }
        return deepcopy(self, shared)

    def play(self, samples, *, delay_seconds=0.3):
        """Returns the keystrokes until `untrusted`, or None."""
        shift = self.now + delay_seconds - samples[0].t
        keystroke_count, count_at_alarm = 0, None
        for sample in samples:
            self.now = sample.t + shift
            self.record(self.pipeline.push(replace(sample, t=self.now)))
            keystroke_count += isinstance(sample, Key) and sample.down
            if count_at_alarm is None and self.state == "untrusted":
                count_at_alarm = keystroke_count
        return count_at_alarm
