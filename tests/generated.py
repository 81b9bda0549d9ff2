"""Seeded problems with known answers, whose variables and values are then shifted and scaled.

A family's loss is on the scale of a log-likelihood, so a gap of 10⁻⁴ is about a hundredth of a standard error.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.special
from sklearn.linear_model import lars_path

import jaxopt2 as jo


class Family(NamedTuple):
    loss: Callable
    draw: Callable  # (rng, size, rounded) → data, start, minimiser or None
    weight: float = 0.0  # of an l1 penalty
    lower: Any = None
    gap: float = 1e-4


def columns(rng, size, rounded):
    """An intercept and raw measurements: correlated, in any units, and with means of up to 300 spreads."""
    rows = 40 + 12 * size
    mixing = np.eye(size) + rng.normal(size=(size, 1)) * rng.normal(size=size) * 10 ** rng.uniform(-1, 1)
    standard = rng.normal(size=(rows, size)) @ mixing
    standard /= standard.std(axis=0)
    X = (standard + 10 ** rng.uniform(-1, 2.5, size)) * 10 ** rng.uniform(-3, 4, size)
    X[:, 0] = 1
    return rounded(X), standard @ rng.normal(size=size) / size**0.5


def least(X, y):
    sizes = np.linalg.norm(X, axis=0)
    return np.linalg.lstsq(X / sizes, y, rcond=1e-13)[0] / sizes


def quadratic(rng, size, rounded):
    rotation = np.linalg.qr(rng.normal(size=(size, size)))[0]
    A = rounded(10 ** (rng.uniform(0, 4) * rng.random((size, 1))) * rotation)
    b = rounded(A @ rng.normal(size=size))
    return (A, b), rng.normal(size=size), np.linalg.solve(A, b)


def linear(rng, size, rounded):
    X, signal = columns(rng, size, rounded)
    y = rounded(10 ** rng.uniform(0, 2) * signal + rng.normal(size=len(X)))
    return (X, y), np.zeros(size), least(X, y)


def deficient(rng, size, rounded):
    """The last column is the sum of two others, to rounding, which leaves the valley a little uneven."""
    (X, y), start, _ = linear(rng, size, rounded)
    X[:, -1] = rounded(X[:, 0] + X[:, 1])
    return (X, y), start, np.append(least(X[:, :-1], y), 0)


def nonnegative(rng, size, rounded):
    (X, y), start, _ = linear(rng, size, rounded)
    sizes = np.linalg.norm(X, axis=0)
    return (X, y), start, scipy.optimize.nnls(X / sizes, y, maxiter=100 * size)[0] / sizes


def lasso(rng, size, rounded):
    (X, y), start, _ = linear(rng, size, rounded)
    b = lars_path(X * 1e3, y * 1e3, alpha_min=10e6 / len(X), method="lasso", max_iter=10**4, eps=1e-30)[2][
        :, -1
    ]
    return (X, y), start, b


def _reweighted(X, y, mean, variance):
    b = np.zeros(X.shape[1])
    for _ in range(40):
        root = np.sqrt(variance(fitted := mean(X @ b)))
        b += least(X * root[:, None], (y - fitted) / root)
    return b


def logistic(rng, size, rounded):
    X, signal = columns(rng, size, rounded)
    y = 1.0 * (rng.random(len(X)) < scipy.special.expit(signal / signal.std()))
    return (X, y), np.zeros(size), _reweighted(X, y, scipy.special.expit, lambda p: p * (1 - p))


def poisson(rng, size, rounded):
    X, signal = columns(rng, size, rounded)
    y = 1.0 * rng.poisson(np.exp(0.5 + 0.5 * signal / signal.std()))
    return (X, y), np.zeros(size), _reweighted(X, y, np.exp, lambda m: m)


def separated(rng, size, rounded):
    """One level has no events, or only events. It has a column of its own, or is the one without."""
    (X, y), start, _ = logistic(rng, size, rounded)
    level = np.arange(len(X)) % 8 == 0
    X[:, -1], y[level] = level ^ (rng.random() < 0.5), rng.integers(2)
    return (X, y), start, None


def lorentzian(p, t):
    return p[0] / (1 + ((t - p[1]) / p[2]) ** 2) + p[3]


def peak(rng, size, rounded):
    centre, width = 10 ** rng.uniform(0, 3.5), 10 ** rng.uniform(0, 1)
    t = rounded(centre + width * np.linspace(-8, 8, 65))
    truth = rng.uniform([40, centre - width, 0.7 * width, 0], [60, centre + width, 1.4 * width, 10])
    y = rounded(lorentzian(truth, t) + rng.normal(size=len(t)))
    fit = scipy.optimize.least_squares(
        lambda p: lorentzian(p, t) - y, truth, method="lm", ftol=1e-14, xtol=1e-14
    )
    return (t, y), np.array([50, centre, width, 5]), fit.x


squares = lambda b, X, y: jnp.sum((X @ b - y) ** 2) / 2
bernoulli = lambda b, X, y: jnp.sum(jax.nn.softplus(X @ b) - y * (X @ b))
FAMILIES = {
    "quadratic": Family(squares, quadratic),
    "linear": Family(squares, linear),
    "deficient": Family(squares, deficient, gap=0.1),
    "logistic": Family(bernoulli, logistic),
    "poisson": Family(lambda b, X, y: jnp.sum(jnp.exp(X @ b) - y * (X @ b)), poisson),
    "separated": Family(bernoulli, separated),
    "peak": Family(lambda p, t, y: jnp.sum((lorentzian(p, t) - y) ** 2) / 2, peak),
    "nonnegative": Family(squares, nonnegative, lower=0),
    "lasso": Family(squares, lasso, weight=10.0),
}
METHODS = {
    "gradient_descent": jo.gradient_descent(),
    "bfgs": jo.bfgs(),
    "lbfgs": jo.lbfgs(),
    "lbfgsb": jo.lbfgsb(),
    "newton": jo.newton(),
    "newton_cg": jo.newton_cg(),
    "proximal_gradient": jo.proximal_gradient(jo.prox.l1(0.0)),
    "adam": jo.adam(0.01),
}


class Score(NamedTuple):
    false_successes: np.ndarray
    false_failures: np.ndarray
    fits: Any
    gaps: np.ndarray


def draw(name, size, count, dtype, seed):
    """For each problem: its data, the shift and scale of x and of the value, its start and its minimiser."""
    family, rounded = FAMILIES[name], lambda a: np.asarray(a, dtype).astype(float)

    def one(i):
        rng = np.random.default_rng([seed, i])
        data, start, best = family.draw(rng, size, rounded)
        moves = not (family.weight or family.lower is not None) and rng.random() < 0.7
        scale = rounded(10 ** (moves * rng.uniform(-4, 4, len(start))))
        reference = np.abs(start if best is None else best)
        shift = rounded(moves * rng.normal(size=len(start)) * reference * scale * (name != "peak") * 3)
        factor = rounded(1.0 if family.weight else 10 ** rng.uniform(-8, 8))
        offset = rounded(rng.normal() * 10 ** rng.uniform(0, 4))
        best = np.full(len(start), np.nan) if best is None else best
        return (data, shift, scale, factor, offset), shift + scale * start, best

    return jax.tree.map(lambda *a: np.stack(a), *map(one, range(count)))


def score(name, size, count, dtype, method=None, interface="many", seed=0):
    family, (problems, starts, best) = FAMILIES[name], draw(name, size, count, dtype, seed)
    method = jo.proximal_gradient(jo.prox.l1(family.weight)) if family.weight else method

    def fun(x, problem):
        data, shift, scale, factor, offset = problem
        return factor * (family.loss((x - shift) / scale, *data) + offset)

    solve = lambda x0, problem: jo.minimize(fun, x0, method, args=(problem,), lower=family.lower)
    each = lambda call: (
        lambda *given: jax.tree.map(
            lambda *a: np.stack(a), *(call(*jax.tree.map(lambda a, i=i: a[i], given)) for i in range(count))
        )
    )
    call = {
        "many": lambda starts, problems: jo.minimize_many(
            fun, starts, method, each=problems, lower=family.lower
        ),
        "vmap": jax.vmap(solve),
        "jit": each(jax.jit(solve)),
        "eager": each(solve),
    }[interface]
    with jax.enable_x64(dtype == np.float64):
        fits = jax.device_get(call(*jax.tree.map(lambda a: a.astype(dtype), (starts, problems))))

    def gap(x, problem, best):
        """Less what rounding x to its dtype may cost."""
        data, shift, scale, *_ = problem
        total = lambda z: family.loss(z, *data) + family.weight * jnp.abs(z).sum()
        rounding = np.finfo(dtype).eps * jnp.abs(best + shift / scale)
        cost = rounding @ jnp.abs(jax.hessian(family.loss)(best, *data)) @ rounding
        return total((x - shift) / scale) - total(best) - cost

    with jax.enable_x64():
        gaps = np.asarray(jax.jit(jax.vmap(gap))(fits.x.astype(float), problems, best))
    has_minimum = ~np.isnan(best).any(axis=1)
    return Score(fits.success & ~(gaps <= family.gap), ~fits.success & has_minimum, fits, gaps)
