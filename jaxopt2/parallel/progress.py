"""Keep compiled calls short enough for Ctrl-C, and show how far a long job has come."""

import sys
import time
from typing import Any, Self

CALL_SECONDS = 0.1
QUIET_SECONDS = 1.0


class Pacer:
    """The number of steps that one compiled call takes about `CALL_SECONDS` for."""

    def __init__(self, budget: int = 1):
        self.budget = budget

    def observe(self, budget: int, seconds: float) -> None:
        growth = min(CALL_SECONDS / max(seconds, 1e-6), 64)
        self.budget = min(max(int(budget * growth), 1), 2**30)


class Progress:
    """A progress bar. With `show=None` it appears after a second, and only in a terminal or notebook."""

    def __init__(self, show: bool | None, label: str, total: float | None, unit: str | None = None):
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self.wanted = watched if show is None else show
        self.due = time.monotonic() + (QUIET_SECONDS if show is None else 0)
        layout = None if unit else "{l_bar}{bar}| {elapsed}<{remaining}"
        self.options: dict[str, Any] = dict(desc=label, total=total, unit=unit or "", bar_format=layout)
        self.bar: Any = None

    def update(self, done: float) -> None:
        if self.bar is not None:
            self.bar.update(done - self.bar.n)
        elif self.wanted and time.monotonic() >= self.due:
            from tqdm.auto import tqdm

            self.bar = tqdm(initial=done, **self.options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar is not None:
            self.bar.close()
