"""Progress bars on standard error, for long-running work."""

from collections.abc import Iterable

from rich.console import Console
from rich.markup import escape
from rich.progress import track


def track_progress[Step](steps: Iterable[Step], description: str, total: int | None = None) -> Iterable[Step]:
    """Yields `steps` while showing a progress bar. `total` is their count, if they have no length."""
    return track(steps, escape(description), total, console=Console(stderr=True), refresh_per_second=2)
