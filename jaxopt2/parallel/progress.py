"""Keep compiled calls short enough for Ctrl-C, and show how far a long job has come."""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, Self

CALL_SECONDS = 0.1
QUIET_SECONDS = 1.0
FIRST_CALL_WORK = 3e9  # operations in about a second, for a call whose speed is not yet known


class Pacer:
    """The number of steps that one compiled call takes about `CALL_SECONDS` for."""

    def __init__(self, budget: int = 1):
        self.budget = budget

    def observe(self, budget: int, seconds: float) -> None:
        growth = min(CALL_SECONDS / max(seconds, 1e-6), 64)
        self.budget = min(max(int(budget * growth), 1), 2**30)


@contextlib.contextmanager
def held_ctrl_c() -> Iterator[threading.Event]:
    """Inside, the first Ctrl-C only sets the event, so that work can be saved and all processes stop together."""
    pressed, before = threading.Event(), signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or before is not signal.default_int_handler:
        yield pressed
        return

    def hold(*_: object) -> None:
        pressed.set()
        signal.signal(signal.SIGINT, before)

    signal.signal(signal.SIGINT, hold)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, before)
    if pressed.is_set():
        raise KeyboardInterrupt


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
