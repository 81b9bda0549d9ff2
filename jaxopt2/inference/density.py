"""Whether exp(−loss) is a distribution of some outcome in the row. Unlike a statistical test, this needs few rows.

Its total over the outcome must not depend on the parameters. Users drop constants, so the usual ones are tried.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core.flat import irregular
from jaxopt2.core.tree import is_key
from jaxopt2.problems.local import NUMBERS_AT_ONCE, Local, widened

ROWS, OUTCOMES = 6, 8192  # that are tried
MOST_LEVELS, MOST_ENTRIES = 64, 12  # of a category, and of an array in which each entry may be the outcome
TOLERANCE = 1e-3  # of the total's change, against that of a typical outcome's probability


class Support(NamedTuple):
    """The values that some entries of a row can take."""

    values: np.ndarray  # axes (row, outcome, entry)
    log_measures: list[np.ndarray]  # each with axes (row, outcome): what the loss may have left out


def is_density(local: Local, covariance: np.ndarray) -> bool:
    leaves, structure = jax.tree.flatten(local.problem.data)
    if any(is_key(a) or jnp.iscomplexobj(a) for a in leaves):
        return False
    leaves = list(map(widened, leaves))
    tables = [a.reshape(local.n, -1) for a in leaves]
    index = np.linspace(0, local.n - 1, ROWS).astype(int)
    with jax.enable_x64():
        push = np.asarray(irregular(local.size, 0, float)) / np.diag(covariance) ** 0.5
    shift = covariance @ push / (push @ covariance @ push) ** 0.5  # one standard error long
    points = np.stack([local.x, local.x + shift / 4])

    @jax.jit
    def losses(points: np.ndarray, rows: list[np.ndarray]) -> jax.Array:
        both = lambda row: jax.vmap(local.loss, (0, None))(points, jax.tree.unflatten(structure, row))
        return jax.lax.map(both, rows, batch_size=max(NUMBERS_AT_ONCE // (2 * local.width), 1))

    def losses_of(i: int, entries: slice, row: int, values: np.ndarray) -> np.ndarray:
        rows = [np.repeat(table[row][None], OUTCOMES, axis=0) for table in tables]
        rows[i][: len(values), entries] = values
        with jax.enable_x64():
            found = losses(points, [a.reshape(OUTCOMES, *like.shape[1:]) for a, like in zip(rows, leaves)])
        return np.asarray(found)[: len(values)]

    places = [(i, entries) for i, table in enumerate(tables) for entries in _entries(table.shape[1])]
    columns = [tables[i][:, entries] for i, entries in places]
    for (i, entries), column in zip(places, columns):
        for support in _supports(column, index, columns):
            found = np.stack([losses_of(i, entries, *case) for case in zip(index, support.values)])
            # Every multiple of a loss ρ(y − m) has a constant total, so that shows nothing.
            if any(_is_constant(found, h) and not _is_constant(2 * found, h) for h in support.log_measures):
                return True
    return False


def _entries(width: int) -> list[slice]:
    singles = range(width) if width <= MOST_ENTRIES else (0, width - 1)
    return [slice(j, j + 1) for j in singles] + [slice(None)] * (width > 1)


def _is_count(column: np.ndarray) -> bool:
    return column.shape[1] == 1 and bool(np.all((column >= 0) & (column % 1 == 0)))


def _supports(column: np.ndarray, index: np.ndarray, others: list[np.ndarray]) -> Iterator[Support]:
    """The levels that were seen, the counts, the real line and the positive numbers."""
    from scipy.special import gammaln

    if 1 < len(levels := np.unique(column, axis=0)) <= MOST_LEVELS:
        yield Support(np.broadcast_to(levels, (ROWS, *levels.shape)), [np.zeros(1)])
    if column.shape[1] > 1 or column.dtype == bool or len(levels) == 1 or not np.isfinite(column).all():
        return
    if _is_count(column):
        k = np.maximum(column[index].astype(float) - OUTCOMES // 2, 0) + np.arange(OUTCOMES)
        trials = (m[index] + 0.0 for m in others if _is_count(m) and np.all(m >= column))
        poisson = -gammaln(k + 1)
        yield Support(k[..., None], [np.zeros(1), poisson, *(poisson - gammaln(m - k + 1) for m in trials)])
    if not jnp.issubdtype(column.dtype, jnp.floating):
        return
    # The spacing grows with the distance from the row's own value, so it suits any spread.
    t = np.linspace(-20, 20, OUTCOMES)
    line = lambda u: u[index] + 1e-5 * u.std() * np.sinh(t)
    yield Support(line(column)[..., None], [np.log(np.cosh(t))])
    if np.all(column > 0):
        logs = np.clip(line(np.log(column)), -600, 600)
        yield Support(np.exp(logs)[..., None], [np.log(np.cosh(t)) + logs, np.log(np.cosh(t))])


def _is_constant(losses: np.ndarray, log_measure: np.ndarray) -> bool:
    """`losses` has axes (row, outcome, point). One that is not a number marks an impossible outcome."""
    with np.errstate(all="ignore"):
        logs = log_measure[..., None] - losses
        logs = np.where(np.isfinite(logs), logs, -np.inf)
        totals = np.logaddexp.reduce(logs, axis=1)
        chances = np.exp(logs - totals[:, None])
        change, typical = np.abs(totals[:, 1] - totals[:, 0]), np.abs(np.diff(chances)).sum(axis=(1, 2))
    return bool(change.sum() < TOLERANCE * typical.sum())
