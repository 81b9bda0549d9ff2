"""`python -m benchmarks.wide [WORD ...]` prints the races whose job has one of the words, the worst first."""

import collections
import compileall
import statistics
import subprocess
import sys
from pathlib import Path

import jax

from benchmarks.timing import race, row, table
from benchmarks.wide import ensembles, solves, updates
from jaxopt2.parallel import programs


def forget_compiled_code():
    jax.clear_caches()
    programs._program.cache_clear()


def measured(entry):
    """Our milliseconds, the fastest accurate peer, and its time over ours, warm and at first. A star says none was."""
    best, first, outputs = race(entry.calls, rounds=4, before_first=forget_compiled_code)
    assert entry.error(outputs.pop("ours")) <= 1, "our answer is not accurate"
    peers = [name for name, output in outputs.items() if entry.error(output) <= 1] or list(outputs)
    peer = min(peers, key=best.get)
    label = peer if entry.error(outputs[peer]) <= 1 else f"{peer}*"
    return 1e3 * best["ours"], label, best[peer] / best["ours"], first[peer] / first["ours"]


def import_seconds():
    code = "import time, jax, optax; t = time.perf_counter(); import jaxopt2; print(time.perf_counter() - t)"
    compileall.compile_dir(Path(programs.__file__).parent.parent, quiet=1)  # as an install does
    return min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))


def main(words):
    results = collections.defaultdict(list)
    for x64 in (False, True):
        jax.config.update("jax_enable_x64", x64)
        for job, races in (*updates.jobs(), *solves.jobs(), *ensembles.jobs()):
            for entry in races() if not words or any(word in job for word in words) else ():
                key = job, entry.interface, entry.size
                results[key].append(measured(entry))
                print(*key, *results[key][-1], file=sys.stderr)
    table("Float32 / float64", "job", "interface", "size", "ms", "fastest peer", "ratio", "first call")
    number = lambda value: f"{value:.3g}" if value < 1000 else f"{value:,.0f}"
    for key, pair in sorted(results.items(), key=lambda item: min(result[2] for result in item[1])):
        times, peers, ratios, firsts = zip(*pair)
        pairs = [" / ".join(map(number, values)) for values in (times, ratios, firsts)]
        row(*key, pairs[0], " / ".join(dict.fromkeys(peers)), *pairs[1:])
    ratios = [result[2] for pair in results.values() for result in pair if "*" not in result[1]]
    counts = f"{sum(r >= 2 for r in ratios)} at 2x or more, {sum(r < 1 for r in ratios)} below 1x"
    print(f"\n{len(ratios)} races without a star: median {statistics.median(ratios):.2f}x, {counts}")
    print(f"Importing jaxopt2 after jax and optax: {import_seconds():.3f} s")


main(sys.argv[1:])
