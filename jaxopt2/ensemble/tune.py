"""Hyper-parameters by gradient descent on a Monte Carlo objective."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core import checks
from jaxopt2.core.rule import Optimizer
from jaxopt2.core.tracing import is_tracing
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.ensemble.result import Ensemble
from jaxopt2.ensemble.simulate import simulate
from jaxopt2.ensemble.sweep import check_keywords
from jaxopt2.problems.base import Problem
from jaxopt2.sampling.bits import U32, as_key, as_words
from jaxopt2.sampling.draws import Purpose, stream

FIRST_STEP, LONGEST_STEP, SHORTEST_STEP = 0.5, 2.0, 2e-3  # in the logarithm or logit of a value
UNIT_INTERVAL = ("momentum", "decay", "b1", "b2")


class Tuned(NamedTuple):
    values: dict[str, float]
    error: float  # the objective's mean at the last step, on fresh runs
    stderr: float
    converged: bool
    trials: int
    ensemble: Ensemble  # the fresh runs

    def __repr__(self) -> str:
        values = ", ".join(f"{keyword}={value:.4g}" for keyword, value in self.values.items())
        ending = "" if self.converged else ", not converged"
        return f"Tuned({values}): {self.error:.4g} ± {self.stderr:.2g} after {self.trials} trials{ending}"


def tune(
    problem: Problem,
    make_optimizer: Callable[..., Optimizer],
    initial: Mapping[str, float],
    x0: PyTree,
    *,
    objective: str = "error",
    maximize: bool = False,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    max_trials: int = 100,
    key: Any = 0,
    **options: Any,
) -> Tuned:
    """Find keywords for `make_optimizer` that minimise the mean of metric `objective` at the last step.

    Set `maximize` for a score. It must be smooth in the keywords: for one such as accuracy, use `sweep`.

    Each trial is one `simulate`, with the same random numbers and forward-mode derivatives. A value stays in
    its open range: (0, 1) for "momentum", "decay", "b1" and "b2", else (0, ∞), unless `ranges` says otherwise.
    A trial in which a run diverges is a rejected step. The result is measured on fresh runs, since the runs
    it was tuned on flatter it. The options are `simulate`'s.

    >>> problem = jo.problems.least_squares([[1, -1], [1, 0], [1, 1], [1, 2]], [0, 1, 1, 3])
    >>> options = dict(steps=50, runs=2000, x_star=[0.8, 0.9])
    >>> tuned = jo.tune(problem, jo.sgd, {"learning_rate": 0.001}, [0, 0], **options)
    >>> round(tuned.values["learning_rate"], 2)
    0.02
    """
    check_keywords(make_optimizer, "initial", initial)
    if is_tracing():
        raise TypeError("tune cannot be traced: differentiate jo.simulate itself")
    if options.get("checkpoint") is not None:
        raise TypeError("tune takes no checkpoint, since its trials are differentiated")
    if unknown := set(ranges or ()) - set(initial):
        raise ValueError(f"ranges has keywords that initial lacks: {sorted(unknown)}")
    limits = {k: (ranges or {}).get(k, (0, 1 if k in UNIT_INTERVAL else np.inf)) for k in initial}
    start = np.array([_free(f"initial[{k!r}]", initial[k], *limits[k]) for k in initial])
    values = lambda free: {k: _limited(u, *limits[k]) for k, u in zip(limits, free)}
    make_optimizer(**initial)
    quiet: dict[str, Any] = options | dict(key=key, record=2)

    def mean(free: Array) -> tuple[Array, Array]:
        runs = simulate(problem, make_optimizer(**values(free)), x0, **quiet)
        if objective not in runs or runs[objective].mean.ndim != 1:
            raise ValueError(f'objective {objective!r} must be a scalar metric; "error" needs x_star')
        value = jnp.where(runs.diverged.any(), jnp.inf, (-1 if maximize else 1) * runs[objective].mean[-1])
        return value, value

    differentiated = jax.jit(jax.jacfwd(mean, has_aux=True))
    evaluate = lambda u: jax.device_get(differentiated(u))
    free, trials, converged, felt = _descend(evaluate, start, checks.count("max_trials", max_trials))
    if flat := [keyword for keyword, has_slope in zip(initial, felt) if not has_slope]:
        raise ValueError(f"the derivative of objective {objective!r} in {flat} is exactly 0, so use jo.sweep")
    found = {keyword: float(value) for keyword, value in values(free).items()}
    fresh_key = as_key(stream(as_words(key), U32(0), Purpose.FRESH))
    fresh = simulate(problem, make_optimizer(**found), x0, key=fresh_key, **options)
    error, stderr = float(fresh[objective].mean[-1]), float(fresh[objective].stderr[-1])
    return Tuned(found, error, stderr, converged and not fresh.diverged.any(), trials, fresh)


def _free(name: str, value: float, low: float, high: float) -> float:
    value = checks.number(name, value, checks.number(f"the lower end for {name}", low), high, ends="()")
    return float(np.log((value - low) / (1 if np.isinf(high) else high - value)))


def _limited(free: Array, low: float, high: float) -> Array:
    return low + (jnp.exp(free) if np.isinf(high) else (high - low) * jax.nn.sigmoid(free))


def _descend(evaluate: Callable, u: np.ndarray, max_trials: int) -> tuple[np.ndarray, int, bool, np.ndarray]:
    """Gradient descent with a step length of its own for each value, which follows the signs alone (Rprop).

    The objective spans many orders of magnitude near instability, where the gradient's size means nothing.
    Also returns the trials, whether it converged, and which values ever had a slope.
    """
    lengths = np.full(len(u), FIRST_STEP)
    (grad, value), trials = evaluate(u), 1
    while not np.isfinite(value + grad.sum()):  # smaller rates and momenta are more stable
        if trials == max_trials or trials > 40:
            raise ValueError("runs diverge at initial, and at far smaller values too")
        u = u - 1
        (grad, value), trials = evaluate(u), trials + 1
    felt = grad != 0
    while trials < max_trials and np.any(lengths * (grad != 0) > SHORTEST_STEP):
        trial = np.clip(u - np.sign(grad) * lengths, -60, 60)
        (new_grad, new_value), trials = evaluate(trial), trials + 1
        felt |= new_grad != 0
        turned = np.sign(new_grad) != np.sign(grad)
        if new_value < value and np.isfinite(new_grad.sum()):
            lengths = np.where(turned, lengths / 2, np.minimum(1.3 * lengths, LONGEST_STEP))
            u, grad, value = trial, new_grad, new_value
        else:
            lengths = np.where(turned | ~turned.any(), lengths / 2, lengths / 1.2)
    return u, trials, not np.any(lengths * (grad != 0) > SHORTEST_STEP), felt
