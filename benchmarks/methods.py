"""Proximal gradient, one-dimensional solves, SVRG, the control variate and inference, beside their peers."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import statsmodels.api as sm
from scipy.optimize import elementwise
from sklearn.linear_model import Lasso

import jaxopt2 as jo
from benchmarks.objectives import logistic_data
from benchmarks.solver_peers import jaxopt
from benchmarks.timing import race, row, seconds, table


def lasso():
    table(
        "Lasso to a residual of 1e-8, ms",
        "rows, columns, solves",
        "jaxopt2",
        "jaxopt",
        "vs jaxopt",
        "scikit-learn",
    )
    for n, p, count in [(100, 20, 1), (1000, 300, 1), (100, 20, 512)]:
        rng = np.random.default_rng(0)
        X = rng.normal(size=(n, p)) + 0.5 * rng.normal(size=(n, 1))
        Y, x0 = jnp.asarray(X[:, :5].sum(1) + rng.normal(size=(count, n))), jnp.zeros(p)
        fun, method = lambda b, y: jnp.mean((X @ b - y) ** 2) / 2, jo.proximal_gradient(jo.prox.l1(0.1))
        peer = jaxopt.ProximalGradient(fun, jaxopt.prox.prox_lasso, tol=1e-8, maxiter=10**5)
        ours = lambda Y: jo.minimize_many(fun, x0[None], method, each=Y, tol=1e-8, norm=2).x
        theirs = jax.vmap(lambda y: peer.run(x0, 0.1, y).params)
        if count == 1:
            ours = jax.jit(lambda Y: jo.minimize(fun, x0, method, args=(Y[0],), tol=1e-8, norm=2).x[None])
            theirs = lambda Y: peer.run(x0, 0.1, Y[0]).params[None]
        descent = lambda Y: Lasso(0.1, fit_intercept=False, tol=1e-9).fit(X, np.asarray(Y).T).coef_
        calls = {"ours": ours, "jaxopt": jax.jit(theirs), "sklearn": descent}
        t, _, found = race({name: functools.partial(call, Y) for name, call in calls.items()}, rounds=3)
        np.testing.assert_allclose(found["ours"], found["jaxopt"], atol=1e-6)
        row(
            f"{n}, {p}, {count}",
            1e3 * t["ours"],
            1e3 * t["jaxopt"],
            t["jaxopt"] / t["ours"],
            1e3 * t["sklearn"],
        )


def scalar():
    table(
        "100,000 solves of eˣ − ax, ms", "method", "jaxopt2", "optimistix", "scipy elementwise", "vs faster"
    )
    a, well, slope = (
        jnp.linspace(0.5, 10, 100_000),
        lambda x, a: jnp.exp(x) - a * x,
        lambda x, a: jnp.exp(x) - a,
    )
    bracket = dict(lower=-2.0, upper=3.0)
    pairs = {
        "newton": (lambda a: jo.scalar.newton(well, 1.0, args=(a,)), optimistix.Newton(1e-10, 1e-10), {}),
        "bisection": (
            lambda a: jo.scalar.bisection(well, -2.0, 3.0, args=(a,), tol=1e-10),
            optimistix.Bisection(1e-10, 1e-10),
            bracket,
        ),
    }
    for name, (ours, solver, options) in pairs.items():
        theirs = lambda a: optimistix.root_find(
            slope, solver, jnp.array(1.0), a, options=options, throw=False
        )
        calls = {
            "ours": functools.partial(jax.jit(jax.vmap(lambda a: ours(a).x)), a),
            "optimistix": functools.partial(jax.jit(jax.vmap(lambda a: theirs(a).value)), a),
            "scipy": lambda: (
                elementwise.find_root(lambda x, a: np.exp(x) - a, (-2, 3), args=(np.asarray(a),)).x
            ),
        }
        t, _, found = race(calls, rounds=3)
        np.testing.assert_allclose(found["ours"], np.log(a), atol=1e-9)
        row(name, *(1e3 * value for value in t.values()), min(t["optimistix"], t["scipy"]) / t["ours"])


def stochastic():
    table("Cost of a step in SGD steps, 2048 runs, float32", "p", "SVRG", "implicit SGD")
    for p in (2, 20):
        with jax.enable_x64(False):
            problem = jo.problems.logistic(*logistic_data(5000, p))
            methods = {"sgd": jo.sgd(0.01), "svrg": jo.svrg(problem, 0.01), "implicit": jo.implicit_sgd(0.01)}
            run = functools.partial(jo.simulate, problem, x0=np.zeros(p), steps=10_000, runs=2048)
            t, _, _ = race(
                {name: functools.partial(run, method) for name, method in methods.items()}, rounds=2
            )
        row(p, t["svrg"] / t["sgd"], t["implicit"] / t["sgd"])


def theory():
    table("Theory and inference", "job", "figure")
    u, y = [0, 0, 0, 0.1, 0.1, 0.3, 0.3, 0.9, 0.9, 0.9], [0, 0, 1, 0, 1, 1, 1, 0, 1, 1]
    with jax.enable_x64(False):
        problem, x0, best = (
            jo.problems.logistic(np.column_stack([np.ones(10), u]), y),
            [-0.2, 1],
            [-0.00935985, 1.26282343],
        )
        options = dict(steps=100_000, runs=4096)
        calls = {
            "plain": lambda: jo.simulate(problem, jo.sgd(0.002), x0, x_star=best, **options)["error"],
            "reduced": lambda: jo.theory.expected_error(problem, best, x0, 0.002, **options),
        }
        t, _, found = race(calls, rounds=1)
    cost = {name: t[name] * found[name].stderr[-1] ** 2 for name in t}
    row(
        "variance × time, `simulate` over `expected_error` (rate 0.002, 10⁵ steps)",
        float(cost["plain"] / cost["reduced"]),
    )

    X, y = (a.astype(float) for a in logistic_data(500, 5))
    problem, rng = jo.problems.logistic(X, y), np.random.default_rng(0)
    x = np.asarray(jo.minimize(problem, np.zeros(5)).x)
    loop = lambda: [sm.Logit(y[i], X[i]).fit(x, disp=0).params for i in rng.integers(500, size=(2000, 500))]
    t, _, _ = race({"ours": lambda: jo.inference.bootstrap(problem, x, 2000), "loop": loop}, rounds=2)
    row("2000-fold logistic bootstrap (500 × 5), statsmodels loop over ours", t["loop"] / t["ours"])
    big = jo.problems.logistic(*logistic_data(10**6, 20), l2=0.01)
    row(
        "`constants` of a logistic regression, 10⁶ × 20, first call, s",
        seconds(lambda: jo.theory.constants(big, np.zeros(20))),
    )


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    parts = {f.__name__: f for f in (lasso, scalar, stochastic, theory)}
    for name in sys.argv[1:] or parts:
        parts[name]()
