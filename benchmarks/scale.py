"""How time and memory grow with the job and the cores, and what checkpoints cost. It needs Linux."""

import functools
import os
import resource
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np

import jaxopt2 as jo
from benchmarks.objectives import logistic_data
from benchmarks.timing import race, row, seconds, table


def ensemble(n=1000, p=2, steps=10_000, runs=4096, **options):
    problem, x0 = jo.problems.logistic(*logistic_data(n, p)), np.zeros(p)
    run = functools.partial(
        jo.simulate, problem, jo.sgd(0.01), x0, steps=steps, runs=runs, x_star=x0, **options
    )
    return lambda **more: run(**more)["error"].stderr


def full_batch(n):
    """Ten iterations on a network with 64 hidden units."""
    loss = lambda w, row: (jnp.tanh(row[0] @ w).mean() - row[1]) ** 2
    problem, w = jo.FiniteSum(loss, logistic_data(n, 8)), np.random.default_rng(0).normal(size=(8, 64))
    return lambda: jo.minimize(problem, w, jo.sgd(0.1), max_steps=10).x


def many(count):
    starts = np.random.default_rng(0).uniform(-2, 2, (count, 4))
    return lambda: jo.minimize_many(jo.problems.rosenbrock, starts).x


def in_a_new_process(expression, cores=None):
    """Its best time in seconds, and its peak memory in MB. `cores` is a slice of the machine's."""
    allowed = sorted(os.sched_getaffinity(0))[cores or slice(None)]
    command = ["taskset", "-c", ",".join(map(str, allowed)), sys.executable, "-m", "benchmarks.scale"]
    return [float(word) for word in subprocess.check_output([*command, "measure", expression]).split()]


def measure(expression):
    best, _, _ = race({"job": eval(expression)}, rounds=4)
    print(best["job"], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def growth():
    table("Ten times the size", "what grows", "from", "time × at each tenfold")
    series = {
        "runs": (10**4, lambda k: ensemble(steps=1000, runs=k)),
        "steps": (10**4, lambda k: ensemble(steps=k, runs=1024)),
        "rows, SGD": (10**4, lambda k: ensemble(n=k)),
        "rows, full batch": (10**4, full_batch),
        "solves": (10**3, many),
    }
    for name, (first, make) in series.items():
        best, _, _ = race({k: make(first * 10**k) for k in range(3)}, rounds=3)
        row(name, f"{first:,}", ", ".join(f"{best[k + 1] / best[k]:.1f}" for k in range(2)))


def memory():
    table("Peak memory of the whole process", "job", "MB")
    jobs = {
        "16 runs, 10³ steps": "ensemble(steps=10**3, runs=16)",
        "16 runs, 10⁷ steps": "ensemble(steps=10**7, runs=16)",
        "10⁶ runs, 50 records": "ensemble(steps=100, runs=10**6)",
        "10⁷ runs, moments only": "ensemble(steps=50, runs=10**7, keep_final=False, keep_samples=False)",
    }
    for name, expression in jobs.items():
        row(name, in_a_new_process(expression)[1])


def cores():
    table("Two cores over one", "job", "speed-up", "two independent processes")
    jobs = {
        "SGD, p = 2": "ensemble(steps=10**5)",
        "SGD, p = 20": "ensemble(p=20, steps=20_000)",
        "solves": "many(50_000)",
    }
    for name, expression in jobs.items():
        best = lambda cores: in_a_new_process(expression, cores)[0]
        one, two = best(slice(1)), best(slice(2))
        with ThreadPoolExecutor() as pool:  # what the machine gives work that shares nothing
            row(name, one / two, sum(one / t for t in pool.map(best, [slice(1), slice(1, 2)])))


def checkpoints():
    table("Checkpoints at the default interval", "job", "without, s", "with, s", "added")
    for name, size in {
        "4096 runs": dict(steps=3 * 10**6),
        "200,000 runs": dict(steps=60_000, runs=200_000),
    }.items():
        run = ensemble(**size)

        def saved():
            with tempfile.TemporaryDirectory() as directory:
                return run(checkpoint=directory)

        seconds(lambda: run(steps=100))
        best, first, _ = race({"without": run, "with": saved}, rounds=2)
        plain, saving = (min(best[k], first[k]) for k in best)
        row(name, plain, saving, f"{saving / plain - 1:.1%}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["measure"]:
        measure(sys.argv[2])
    else:
        parts = {f.__name__: f for f in (memory, cores, growth, checkpoints)}
        for name in sys.argv[1:] or parts:
            parts[name]()
