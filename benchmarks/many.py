"""Batched solves, implicit gradients and sweeps beside their peers, in float64."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optimistix

import jaxopt2 as jo
from benchmarks import solver_peers as peers
from benchmarks.objectives import denoise, logistic, logistic_data, quartic, rosenbrock
from benchmarks.timing import race, row, table

TOL = 1e-6
JOBS = [(rosenbrock, 2, 4096), (logistic, 2, 4096), (quartic, 3, 4096), (rosenbrock, 3, 4096)]
JOBS += [(rosenbrock, 10, 1024), (logistic, 20, 512), (denoise, 50, 256)]


def starts(count, n):
    return jnp.asarray(np.random.default_rng(0).uniform(-2, 2, (count, n)))


def solves():
    table(
        "Many starts, µs per solve",
        "objective, n, starts",
        "minimize_many",
        "vmap(minimize)",
        "optax",
        "optimistix",
        "vs faster",
        "vmap vs faster",
    )
    for make, n, count in JOBS:
        fun, x0 = make(n)[0], starts(count, n)
        batched = lambda solve: jax.jit(jax.vmap(functools.partial(solve, fun, tol=TOL)))
        calls = {
            "many": lambda x0, fun=fun: jo.minimize_many(fun, x0, tol=TOL),
            "vmap": batched(jo.minimize),
            "optax": batched(peers.optax_lbfgs),
            "optimistix": batched(peers.optimistix_bfgs),
        }
        best, _, found = race({name: functools.partial(call, x0) for name, call in calls.items()}, rounds=3)
        assert found["many"].success.all() and found["vmap"].success.all()
        peer = min(best["optax"], best["optimistix"])
        row(
            f"{make.__name__}, {n}, {count}",
            *(1e6 * t / count for t in best.values()),
            peer / best["many"],
            peer / best["vmap"],
        )


def bounded():
    table(
        "Many starts within [−0.5, 0.7], µs per solve",
        "objective, n, starts",
        "minimize_many",
        "jaxopt",
        "scipy loop",
        "vs faster",
    )
    box = dict(lower=-0.5, upper=0.7, tol=TOL)
    for make, n, count in [(rosenbrock, 2, 512), (logistic, 5, 512), (denoise, 20, 256)]:
        fun, x0 = make(n)[0], jnp.clip(starts(count, n) / 3, -0.5, 0.7)
        one = peers.scipy_lbfgsb(fun, **box)
        calls = {
            "many": functools.partial(jo.minimize_many, fun, **box),
            "jaxopt": jax.jit(jax.vmap(functools.partial(peers.jaxopt_lbfgsb, fun, **box))),
            "scipy": lambda x0, one=one: [one(x) for x in np.asarray(x0)],
        }
        best, _, found = race({name: functools.partial(call, x0) for name, call in calls.items()}, rounds=2)
        assert found["many"].success.all()
        row(
            f"{make.__name__}, {n}, {count}",
            *(1e6 * t / count for t in best.values()),
            min(best["jaxopt"], best["scipy"]) / best["many"],
        )


def straggler():
    table(
        "One hard solve among 4096, ms", "easy only", "with the hard one", "the hard one alone", "added / own"
    )
    fun = lambda x, stiffness: stiffness * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2
    x0, easy = jnp.tile(jnp.array([-1.2, 1.0]), (4096, 1)), jnp.ones(4096)
    options = dict(tol=1e-2, max_steps=10**6)
    many = lambda each: functools.partial(jo.minimize_many, fun, x0, each=each, **options)
    alone = functools.partial(jo.minimize, fun, x0[0], args=(1e13,), **options)
    best, _, _ = race({"easy": many(easy), "mixed": many(easy.at[77].set(1e13)), "alone": alone})
    row(*(1e3 * t for t in best.values()), (best["mixed"] - best["easy"]) / best["alone"])


def gradients():
    table("Gradient through a solve, ms", "objective, n", "jaxopt2", "optimistix", "jaxopt", "vs faster")
    for make, n in [(logistic, 5), (logistic, 50), (denoise, 200), (quartic, 2000)]:
        fun, x0 = make(n)
        inner, x0 = lambda x, penalty, fun=fun: fun(x) + penalty @ x**2, jnp.asarray(x0)
        solver = (optimistix.BFGS if n <= 50 else optimistix.LBFGS)(rtol=TOL / 10, atol=TOL / 10)
        adjoint = (
            optimistix.ImplicitAdjoint() if n <= 200 else optimistix.ImplicitAdjoint(_conjugate_gradients())
        )
        solvers = {
            "ours": lambda p: jo.minimize(inner, x0, args=(p,), tol=TOL).x,
            "optimistix": lambda p: (
                optimistix.minimise(inner, solver, x0, p, max_steps=5000, adjoint=adjoint).value
            ),
            "jaxopt": lambda p: peers.jaxopt.LBFGS(inner, tol=TOL, maxiter=5000).run(x0, p).params,
        }
        outer = lambda solve: jax.jit(jax.grad(lambda p: jnp.sum((solve(p) - 1) ** 2)))
        best, _, found = race({name: functools.partial(outer(s), jnp.ones(n)) for name, s in solvers.items()})
        np.testing.assert_allclose(found["ours"], found["optimistix"], atol=1e-4)
        row(
            f"{make.__name__}, {n}",
            *(1e3 * t for t in best.values()),
            min(best["optimistix"], best["jaxopt"]) / best["ours"],
        )


def _conjugate_gradients():
    import lineax

    return lineax.Normal(lineax.CG(rtol=1e-8, atol=1e-8))


def sweeps():
    table(
        "A sweep of 16 rates × 256 runs in float32, ns per step",
        "optimiser, p",
        "sweep",
        "simulate",
        "sweep / simulate",
    )
    for make, p in [(jo.sgd, 2), (jo.adam, 10)]:
        with jax.enable_x64(False):
            problem, x0 = jo.problems.logistic(*logistic_data(10_000, p)), np.zeros(p)
            grid, steps = {"learning_rate": np.geomspace(1e-3, 0.1, 16)}, 100_000 // p
            calls = {
                "sweep": functools.partial(jo.sweep, problem, make, grid, x0, steps=steps, runs=256),
                "simulate": functools.partial(jo.simulate, problem, make(0.01), x0, steps=steps, runs=4096),
            }
            best, _, _ = race(calls, rounds=3)
        row(
            f"{make.__name__}, {p}",
            *(1e9 * t / 4096 / steps for t in best.values()),
            best["sweep"] / best["simulate"],
        )


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    parts = {f.__name__: f for f in (solves, bounded, straggler, gradients, sweeps)}
    for name in sys.argv[1:] or parts:
        parts[name]()
