"""`jo.minimize` beside optax, optimistix, jaxopt and scipy, in float64, to a largest gradient entry of 1e-6."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt2 as jo
from benchmarks import solver_peers as peers
from benchmarks.objectives import denoise, logistic, quartic, rosenbrock
from benchmarks.timing import race, row, summarise, table

TOL = 1e-6
FREE = [(rosenbrock, 2), (rosenbrock, 10), (rosenbrock, 100), (logistic, 5), (logistic, 50), (logistic, 500)]
FREE += [
    (quartic, 3),
    (quartic, 30),
    (denoise, 1000),
    (quartic, 10_000),
    (denoise, 100_000),
    (quartic, 1_000_000),
]
BOUNDED = [
    (rosenbrock, 2),
    (rosenbrock, 25),
    (logistic, 10),
    (logistic, 200),
    (denoise, 1000),
    (quartic, 100_000),
]


def contest(fun, x0, rivals, **bounds):
    """Milliseconds for us under `jit` and eagerly, and for each rival; also the first calls."""
    x0, solve = jnp.asarray(x0), lambda x0: jo.minimize(fun, x0, tol=TOL, **bounds).x
    calls = {"jit": jax.jit(solve), "eager": solve} | rivals
    best, first, found = race({name: functools.partial(call, x0) for name, call in calls.items()}, rounds=3)
    for name in ("jit", "eager"):
        x = found[name]
        step = jnp.clip(x - jax.grad(fun)(x), bounds.get("lower", -np.inf), bounds.get("upper", np.inf)) - x
        assert abs(step).max() <= 1.01 * TOL
    return {name: 1e3 * t for name, t in best.items()}, first


def unconstrained():
    table(
        "Unconstrained, ms",
        "objective, n",
        "jaxopt2",
        "optax",
        "optimistix",
        "scipy",
        "vs fastest",
        "eager",
        "first call, s",
        "optax's, s",
    )
    ratios = []
    for make, n in FREE:
        fun, x0 = make(n)
        jitted = lambda peer: jax.jit(functools.partial(peer, fun, tol=TOL))
        rivals = {"optax": jitted(peers.optax_lbfgs), "scipy": peers.scipy_lbfgsb(fun, TOL)}
        rivals |= {"optimistix": jitted(peers.optimistix_bfgs)} if n <= 1000 else {}  # its matrix is dense
        t, first = contest(fun, x0, rivals)
        ratios.append(min(t[name] for name in rivals) / t["jit"])
        others = t["optax"], t.get("optimistix", "–"), t["scipy"]
        row(
            f"{make.__name__}, {n}", t["jit"], *others, ratios[-1], t["eager"], first["eager"], first["optax"]
        )
    summarise("Against the fastest peer", ratios)


def bounded():
    table(
        "Within [−0.5, 0.7], ms",
        "objective, n",
        "jaxopt2",
        "jaxopt",
        "scipy",
        "vs faster",
        "eager",
        "first call, s",
    )
    box = dict(lower=-0.5, upper=0.7)
    for make, n in BOUNDED:
        fun, x0 = make(n)
        rivals = {"jaxopt": jax.jit(functools.partial(peers.jaxopt_lbfgsb, fun, tol=TOL, **box))}
        t, first = contest(
            fun, np.clip(x0, -0.5, 0.7), rivals | {"scipy": peers.scipy_lbfgsb(fun, TOL, **box)}, **box
        )
        ratio = min(t["jaxopt"], t["scipy"]) / t["jit"]
        row(f"{make.__name__}, {n}", t["jit"], t["jaxopt"], t["scipy"], ratio, t["eager"], first["eager"])


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    for part in sys.argv[1:] or ["unconstrained", "bounded"]:
        {"unconstrained": unconstrained, "bounded": bounded}[part]()
