"""The bootstrap."""

import collections
import functools
import math
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxopt2.core import checks, settings, tree
from jaxopt2.core.box import Box
from jaxopt2.core.flat import Layout
from jaxopt2.core.status import Status
from jaxopt2.core.tree import PyTree
from jaxopt2.inference.identification import Identification
from jaxopt2.optimizers.newton import newton
from jaxopt2.parallel import Checkpoint
from jaxopt2.problems.local import Local
from jaxopt2.sampling.bits import as_words
from jaxopt2.solve import safeguards
from jaxopt2.solve.many import minimize_many

WEIGHTS_AT_ONCE = 2**22


class Bootstrap(NamedTuple):
    samples: PyTree  # every replicate's fit, along a leading axis
    stderr: PyTree  # over the fits that succeeded
    failed: np.ndarray  # per replicate

    def interval(self, level: float = 0.95) -> tuple[PyTree, PyTree]:
        """The ends of the percentile interval. A failed fit counts as lying beyond both, so many make it infinite."""
        tail = (1 - checks.number("level", level, 0, 1, ends="()")) / 2

        def lower(samples: np.ndarray) -> np.ndarray:
            failed = self.failed.reshape(-1, *[1] * (samples.ndim - 1))
            return np.quantile(np.where(failed, -np.inf, samples), tail, axis=0, method="lower")

        return jax.tree.map(lower, self.samples), jax.tree.map(lambda a: -lower(-a), self.samples)

    def __repr__(self) -> str:
        return f"Bootstrap of {len(self.failed):,} replicates, {self.failed.sum():,} failed\n  stderr: {self.stderr}"


@settings.own()
def bootstrap(
    problem: Any, x_hat: PyTree, replicates: int, key: Any = 0, *, frequency: bool = False, **options: Any
) -> Bootstrap:
    """Refit on rows resampled with replacement, starting from `x_hat`. The options are `minimize_many`'s.

    A resample is a vector of counts, made when its turn comes, so memory does not grow as replicates × rows.
    With `frequency`, weights are counts of identical rows, each of which is resampled. A fit that fails, or whose
    resample cannot identify every coefficient, is flagged in `.failed` and warned of. It stays in `.samples` but
    not in `.stderr`.

    >>> problem = jo.problems.least_squares(np.ones((100, 1)), np.arange(100) % 2)
    >>> round(float(jo.inference.bootstrap(problem, [0.5], 2000).stderr[0]), 2)
    0.05
    """
    local, replicates = Local(problem, x_hat, "x_hat"), checks.count("replicates", replicates, minimum=2)
    n, w, words = local.n, local.given_weights, [int(word) for word in as_words(key)]
    options.setdefault(
        "method", newton() if local.size <= 12 and not {"lower", "upper"} & set(options) else None
    )

    def resample(replicate: int) -> np.ndarray:
        rng = np.random.default_rng([*words, replicate])
        return (
            rng.multinomial(round(w.sum()), w / w.sum())
            if frequency
            else w * np.bincount(rng.integers(n, size=n), minlength=n)
        )

    chunk = math.ceil(replicates / math.ceil(replicates * n / max(WEIGHTS_AT_ONCE, n)))
    refit, start = (
        lambda x, weights: problem.replace(weights=weights)(x),
        jax.tree.map(lambda a: a[None], local.params),
    )
    parts, checkpoint = [], options.pop("checkpoint", None)
    identification = Identification(local, bool(options.get("maximizing")))
    for first in range(0, replicates, chunk):
        weights = np.array([resample(r) for r in range(first, first + chunk)], local.layout.dtype)
        part = None if checkpoint is None else Checkpoint.of(checkpoint).part(f"from-{first}")
        solve: Any = functools.partial(minimize_many, refit, each=weights, checkpoint=part, **options)
        fits = safeguards.guarded(solve, problem, start, options["method"], options, weights)
        fits = jax.device_get(fits)
        x, grad = (tree.as_matrix(part) for part in (fits.x, fits.grad))
        lost = identification.is_lost(x, weights, _held(x, grad, local, options))
        parts.append((fits.x, fits.status, lost))
    samples, status, lost = jax.tree.map(lambda *part: np.concatenate(part)[:replicates], *parts)
    if (failed := lost | (status != Status.CONVERGED)).any():
        unidentified = "with no unique minimum, as when a resample misses a rare level or its events"
        causes = collections.Counter(Status(code).name if code else unidentified for code in status[failed])
        warnings.warn(
            f"{failed.sum()} of {replicates} bootstrap fits failed ({'; '.join(f'{n} {c}' for c, n in causes.items())})"
            ". stderr leaves them out, and so may be too small",
            stacklevel=3,
        )
    spread = lambda a: (
        a[~failed].std(axis=0, ddof=1, dtype=float) if np.sum(~failed) > 1 else np.full(a.shape[1:], np.nan)
    )
    return Bootstrap(samples, jax.tree.map(spread, samples), failed)


def _held(x: np.ndarray, grad: np.ndarray, local: Local, options: dict[str, Any]) -> np.ndarray:
    """The entries of these fits that a bound or a proximal operator decides, and not the data alone."""
    rule, held = getattr(options["method"], "update", None), np.zeros(x.shape, bool)
    if getattr(rule, "prox", None) is not None:
        return (grad != 0) | (x == 0)
    for box in filter(None, (Box.of(options.get("lower"), options.get("upper")), getattr(rule, "box", None))):
        box = box.flat(Layout.of(local.params))
        held |= np.asarray(box.blocked(x, grad) | (box.lower == box.upper))
    return held
