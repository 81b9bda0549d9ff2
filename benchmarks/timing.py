"""Timing and tables."""

import os
import platform
import statistics
import time

import jax


def seconds(call):
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def race(contenders, rounds=5, before_first=lambda: None):
    """Per name: the best time, the first call's time and its output. Contenders take turns."""
    first, outputs = {}, {}
    for name, call in contenders.items():
        before_first()
        start = time.perf_counter()
        outputs[name] = jax.block_until_ready(call())
        first[name] = time.perf_counter() - start
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, call in contenders.items():
            repeats = 20 if best[name] < 1e-3 else 1
            best[name] = min(best[name], *(seconds(call) for _ in range(repeats)))
    return best, first, outputs


def table(title, *columns):
    machine = f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, {platform.machine()}"
    print(f"\n{title} (jax {jax.__version__}, {machine})\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def row(*cells):
    text = lambda c: (f"{c:.3g}" if c < 1000 else f"{c:,.0f}") if isinstance(c, float) else str(c)
    print("| " + " | ".join(map(text, cells)) + " |", flush=True)


def summarise(name, ratios):
    print(f"\n{name}: geometric mean {statistics.geometric_mean(ratios):.2f}x, least {min(ratios):.2f}x")
