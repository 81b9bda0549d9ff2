"""Every optimiser and driver through each interface, beside its fastest peer."""

from collections.abc import Callable
from typing import NamedTuple


class Race(NamedTuple):
    interface: str
    size: str
    calls: dict[str, Callable]  # "ours", and the peers
    error: Callable  # of a call's output: above 1, it is too far from right to count
