"""The keystroke encoders: the default architecture, and the CNN of Baldwin et al."""

import numpy as np
import torch
from torch import Tensor, nn

from ..training.layers import VECTOR_SIZE, SequenceEncoder
from ..training.recipe import WindowsBySubject
from .layout import GAP, HOLD, KEY, KEY_CODES, MIN_VALID_HOLD_SECONDS, is_prose_key

_PAUSE_SECONDS = 1.5
_TIMING_FEATURE_COUNT = 9
_CHANNEL_COUNT = 96
# Keys that are too rare to learn separately share an embedding, by prefix or by alias.
_KEY_CLASS_PREFIXES = ("Digit", "Numpad", "Arrow", "Control", "Alt", "Meta")
_KEY_ALIASES = (
    {"Delete": "Backspace"}
    | dict.fromkeys(
        ("Escape", "Home", "End", "PageUp", "PageDown", "Backslash", "Backquote", "IntlBackslash"),
        "Unidentified",
    )
    | dict.fromkeys(("BracketLeft", "BracketRight", "Equal"), "Minus")
)

_PAPER_KEY_COUNT = 20
_PAPER_MAX_INTERVAL_SECONDS = 0.5


class KeystrokeNetwork(nn.Module):
    """The default encoder: timing features, conditioned on each digraph, then a sequence encoder."""

    key_classes: Tensor
    prose_keys: Tensor

    def __init__(self) -> None:
        super().__init__()
        key_classes = _compute_key_classes()
        self.register_buffer("key_classes", torch.tensor(key_classes))
        self.register_buffer("prose_keys", torch.tensor(list(map(is_prose_key, KEY_CODES))).float())
        self.key = nn.Embedding(max(key_classes) + 1, 16)
        self.gate = nn.Linear(32, _CHANNEL_COUNT)
        self.shift = nn.Linear(32, _CHANNEL_COUNT)
        self.timing = nn.Linear(_TIMING_FEATURE_COUNT, _CHANNEL_COUNT)
        self.encoder = SequenceEncoder(_CHANNEL_COUNT, dilations=(1, 1, 1, 1), pooled_channels=256)

    def valid_mask(self, window: Tensor) -> Tensor:
        """Returns [batch, keystrokes]: 1 for keystrokes that are pooled, 0 for those that are only context.

        Numbers, shortcuts and repeated taps of one key depend more on the task than on the subject, and a
        hold below MIN_VALID_HOLD_SECONDS depends on the keyboard.
        """
        keys = window[..., KEY]
        is_repeated = (keys == _delay_one_step(keys)) & (keys == _delay_one_step(_delay_one_step(keys)))
        return self.prose_keys[keys.long()] * (~is_repeated & (window[..., HOLD] >= MIN_VALID_HOLD_SECONDS))

    def forward(self, window: Tensor) -> Tensor:
        """Encodes raw windows [batch, keystrokes, 3] as [batch, VECTOR_SIZE]."""
        key_embeddings = self.key(self.key_classes[window[..., KEY].long()])
        digraphs = torch.cat([key_embeddings, _delay_one_step(key_embeddings)], dim=2)
        hidden = self.timing(_compute_timing_features(window)) * (1 + self.gate(digraphs)) + self.shift(
            digraphs
        )
        vectors: Tensor = self.encoder(hidden.relu(), self.valid_mask(window))
        return vectors


class PaperKeystrokeNetwork(nn.Module):
    """The CNN of Baldwin et al., over an image of the press and release events of the most common keys."""

    common_keys: Tensor

    def __init__(self, windows_by_subject: WindowsBySubject) -> None:
        super().__init__()
        keystrokes = torch.from_numpy(
            np.concatenate([window for windows in windows_by_subject for window in windows])
        )
        key_counts = torch.bincount(keystrokes[:, KEY].long(), minlength=_PAPER_KEY_COUNT)
        self.register_buffer("common_keys", key_counts.topk(_PAPER_KEY_COUNT).indices.float())
        intervals = _split_into_events(keystrokes[None])[2]
        self.event_rate_hz = 1 / intervals[intervals <= _PAPER_MAX_INTERVAL_SECONDS].mean().item()
        self.per_key = nn.Sequential(
            nn.Conv2d(2, 8, (3, 1), padding=(1, 0)), nn.ReLU(), nn.AvgPool2d((7, 1), 1)
        )
        self.across_keys = nn.Sequential(nn.Conv1d(8 * _PAPER_KEY_COUNT, 128, 7), nn.ReLU())
        # Batch normalization only speeds up training: at inference it folds into the linear layer.
        self.vector = nn.Sequential(
            nn.BatchNorm1d(128), nn.Linear(128, VECTOR_SIZE), nn.ReLU(), nn.Dropout(0.75)
        )

    def forward(self, window: Tensor) -> Tensor:
        """Encodes raw windows [batch, keystrokes, 3] as [batch, VECTOR_SIZE]."""
        keys, is_release, intervals = _split_into_events(window)
        intensity = (1 - (-self.event_rate_hz * intervals).exp()) * (intervals <= _PAPER_MAX_INTERVAL_SECONDS)
        pixels = (keys[..., None] == self.common_keys) * intensity[..., None]
        image = torch.stack([pixels * ~is_release[..., None], pixels * is_release[..., None]], dim=3)
        key_features = self.per_key(image.permute(0, 3, 1, 2))
        # The paper's 7 x 20 filter spans all key columns, so it equals a 1-D filter over their channels.
        sequences = self.across_keys(key_features.permute(0, 2, 3, 1).flatten(2).transpose(1, 2))
        vectors: Tensor = self.vector(sequences.mean(dim=2))
        return vectors


def _compute_key_classes() -> list[int]:
    """Returns the embedding index of each entry of KEY_CODES."""
    class_names = [
        next(filter(code.startswith, _KEY_CLASS_PREFIXES), _KEY_ALIASES.get(code, code)) for code in KEY_CODES
    ]
    unique_names = list(dict.fromkeys(class_names))
    return [unique_names.index(name) for name in class_names]


def _delay_one_step(values: Tensor) -> Tensor:
    """Shifts [batch, steps, ...] one step later in time, repeating the first step."""
    return torch.cat([values[:, :1], values[:, :-1]], dim=1)


def _compute_signed_log(seconds: Tensor) -> Tensor:
    return seconds.sign() * (1 + seconds.abs() / 0.04).log()


def _compute_timing_features(window: Tensor) -> Tensor:
    """Maps raw windows [batch, keystrokes, 3] to [batch, keystrokes, _TIMING_FEATURE_COUNT]."""
    gap = window[..., GAP].clamp(0.0, _PAUSE_SECONDS)
    hold = window[..., HOLD].clamp(0.0, 1.0)
    flight = gap - _delay_one_step(hold)
    has_valid_hold = (hold >= MIN_VALID_HOLD_SECONDS).to(gap.dtype)
    features = [
        3 * ((hold + 0.02) / 0.12).log() * has_valid_hold,
        1.5 * ((gap + 0.02) / 0.2).log(),
        _compute_signed_log(flight) - 1,
        _compute_signed_log(flight + hold) - 1.7,
        (flight / 0.03).tanh(),
        2 * ((hold - 0.1) / 0.06).tanh() * has_valid_hold,
        (gap >= _PAUSE_SECONDS).to(gap.dtype),
        1 - has_valid_hold,
        1 - _delay_one_step(has_valid_hold),
    ]
    return torch.stack(features, dim=2)


def _split_into_events(window: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Splits raw windows [batch, keystrokes, 3] into press and release events, in time order.

    Returns the key index, a release flag and the seconds since the previous event, each as
    [batch, 2 * keystrokes].
    """
    # Sort on integer ticks with the index as tie-breaker, so that all runtimes order equal times identically.
    press_ticks = (window[..., GAP] * 1e4).round().long().cumsum(dim=1)
    ticks = torch.cat([press_ticks, press_ticks + (window[..., HOLD] * 1e4).round().long()], dim=1)
    order = (ticks * ticks.shape[1] + torch.arange(ticks.shape[1], device=window.device)).argsort(dim=1)
    ticks = ticks.gather(1, order)
    intervals = (ticks - _delay_one_step(ticks)) / 1e4
    return window[..., KEY].repeat(1, 2).gather(1, order), order >= window.shape[1], intervals
