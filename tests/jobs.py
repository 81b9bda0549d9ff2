"""Jobs that the tests run in other processes: `python -m tests.jobs NAME FOLDER ...`."""

import multiprocessing
import os
import pickle
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt2 as jo
from tests.references import tiny


def python(*arguments, **options):
    command, environment = [sys.executable, *map(str, arguments)], os.environ | {"JAX_PLATFORMS": "cpu"}
    return subprocess.Popen(command, cwd=Path(__file__).parent.parent, env=environment, **options)


def start(*arguments):
    return python("-m", "tests.jobs", *arguments)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def finish(*processes):
    try:
        assert [process.wait(200) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()


def row_numbers():
    """A problem whose gradient at step t is the row number drawn, so that SGD at rate 1 sums them."""
    return jo.FiniteSum(lambda x, row: -x * row, np.arange(50.0))


def ensembles(**options):
    sums = jo.simulate(
        row_numbers(), jo.sgd(1.0), 0.0, steps=20, runs=7, metrics={"x": lambda x: x}, **options
    )
    grid = {"learning_rate": [0.01, 0.1]}
    swept = jo.sweep(tiny(), jo.adam, grid, [0, 0], steps=100, runs=1001, x_star=[0.8, 0.9], **options)
    return {"indices": np.diff(sums["x"].samples), "final": swept.final, "mean": swept["error"].mean}


def solves(**options):
    shifts = np.linspace(0, 1, 29)
    fits = jo.minimize_many(
        lambda x, a: jnp.sum(jnp.cosh(x - a)), np.ones((1, 13)), jo.newton(), each=shifts, **options
    )
    return {"x": fits.x, "status": fits.status}


def regression_data():
    rng = np.random.default_rng(0)
    return rng.normal(size=(4000, 3)), rng.poisson(2.0, 4000), rng.uniform(0.5, 2, 4000)


def sharded_fit():
    """Also says whether the compiled solve gathers anything, with the loss taken whole and in chunks."""
    sharding = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), jax.P("rows"))
    X, y, w = (jax.make_array_from_callback(a.shape, sharding, a.__getitem__) for a in regression_data())
    problem = jo.problems.poisson(X, y, weights=w)
    fit = jo.minimize(problem, jnp.zeros(3))
    with mock.patch.multiple(jo.problems.finite_sum, WHOLE_NUMBERS=300, CHUNK_NUMBERS=300):
        jax.clear_caches()
        solve = (
            jax.jit(lambda problem: jo.minimize(problem, np.zeros(3), jo.newton_cg()).x)
            .lower(problem)
            .compile()
        )
    gathers = any(word in solve.as_text() for word in ("all-gather", "all-to-all", "collective-permute"))
    return {
        "fit": fit.x,
        "chunked fit": solve(problem),
        "gathers": gathers,
        "whole": problem.data[0].is_fully_replicated,
    }


def report(path, results):
    path.write_bytes(pickle.dumps(jax.device_get(results)))


def on_virtual_devices(folder):
    jax.config.update("jax_num_cpu_devices", 8)
    three = jax.sharding.Mesh(jax.devices()[2:5], ("any name",))
    report(folder / "8", ensembles() | solves() | sharded_fit())
    report(folder / "3", ensembles(mesh=three) | solves(mesh=three))
    with jax.set_mesh(jax.make_mesh((8,), ("rows",))):
        report(folder / "explicit", ensembles() | sharded_fit())
    wide = jo.problems.least_squares(np.eye(30), np.ones(30))  # batched LAPACK on every device would deadlock
    assert np.allclose(jo.simulate(wide, jo.newton(), np.ones(30), steps=2, runs=2000).final, 1)
    square = jax.make_mesh((2, 2), ("a", "b"), devices=jax.devices()[:4])
    report(folder / "traced", jax.jit(jax.value_and_grad(lambda rate: mean_error(rate, mesh=square)))(0.05))


def mean_error(rate, **options):
    runs = jo.simulate(tiny(), jo.sgd(rate), [0, 0], steps=20, runs=9, x_star=[0.8, 0.9], **options)
    return runs["error"].mean[-1]


def long_job(**options):
    """Several waves, with a state for each run."""
    given = dict(steps=6000, runs=20_000, x_star=[0.8, 0.9], record=7, key=3) | options
    runs = jo.simulate(tiny(), jo.adam(0.01), [0, 0], **given)
    return {"final": runs.final, "samples": runs["error"].samples}


def in_a_cluster(folder, port, process):
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, int(process), coordinator_bind_address=address)
    results = ensembles() | solves() | sharded_fit()
    try:
        long_job(key=int(process))
    except ValueError as error:
        results["refusal"] = str(error)
    local = jax.sharding.Mesh(jax.local_devices(), ("local",))
    long_job(key=int(process), runs=3, steps=1, mesh=local)
    job = lambda: long_job(runs=4001, checkpoint=jo.Checkpoint(folder / "saved", every=0))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores Ctrl-C

    def save_then_interrupt(*arguments, save=jo.parallel.store.Store.save):
        save(*arguments)
        if process == "1":
            signal.raise_signal(signal.SIGINT)

    try:
        with mock.patch.object(jo.parallel.store.Store, "save", save_then_interrupt), dawdling():
            job()
    except KeyboardInterrupt:
        with mock.patch.object(
            jo.parallel.identity, "_program", lambda *_: None
        ):  # so that lanes are replayed
            results["resumed"] = job()["final"]
    report(folder / process, results)


def saves(directory):
    """The serial number of the last whole save."""
    names = (path.name.partition("_")[2] for path in directory.glob("jaxopt2_*"))
    return max((int(name) for name in names if name.isdigit()), default=0)


def wait_until(condition):
    while not condition():
        time.sleep(0.001)


def dawdling(seconds=0.05):
    """Short calls with a pause after each, so that no machine is done before it is disturbed."""

    def dawdle(pacer, *_):
        pacer.budget = 99
        time.sleep(seconds)

    return mock.patch.object(jo.parallel.Pacer, "observe", dawdle)


def victim(folder, slowly):
    def write_slowly(*arguments, write=np.savez, **arrays):
        time.sleep(0.02 * slowly)
        write(*arguments, **arrays)

    dawdling(0.05 * slowly).start()
    jo.parallel.machine.cores, np.savez = lambda: 2, write_slowly
    jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    report(folder / "result", long_job(checkpoint=jo.Checkpoint(folder / "saved", every=0)))


def killed_again_and_again(folder):
    """Each victim is forked before JAX has a backend, which spares it the imports."""
    saved, rng, kills = folder / "saved", random.Random(0), []
    is_saving = lambda: any(saved.glob("*tmp*"))
    while len(kills) < 20 and not (folder / "result").exists():
        process, before = (
            multiprocessing.get_context("fork").Process(target=victim, args=(folder, True)),
            saves(saved),
        )
        process.start()
        wait_until(lambda: saves(saved) > before or not process.is_alive())  # noqa: B023
        if len(kills) % 2:
            wait_until(lambda: is_saving() or not process.is_alive())  # noqa: B023
        time.sleep(rng.uniform(0, 0.03 if len(kills) % 2 else 0.15))
        os.kill(process.pid, signal.SIGKILL)
        process.join()
        kills.append((process.exitcode, is_saving()))
    victim(folder, False)
    report(folder / "kills", kills)


def peak_memory(folder):
    def peak_after(steps, runs):
        error = jo.simulate(tiny(), jo.sgd(0.01), [0, 0], steps=steps, runs=runs, x_star=[0.8, 0.9])["error"]
        assert np.all(error.interval()[0] < error.quantile(1.0) + 1e-6)
        status = Path("/proc/self/status").read_text()  # getrusage would count the parent's peak too
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])

    report(folder / "peaks", [peak_after(10**3, 8), peak_after(10**7, 8), peak_after(100, 10**6)])


if __name__ == "__main__":
    name, folder, *rest = sys.argv[1:]
    globals()[name](Path(folder), *rest)
