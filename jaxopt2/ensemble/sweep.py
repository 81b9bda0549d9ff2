"""A grid of hyper-parameters times many runs, in one program."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxopt2.core import arrays, checks
from jaxopt2.core.node import static
from jaxopt2.core.rule import Optimizer, as_rule
from jaxopt2.core.tracing import foreign, is_traced
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.ensemble.launch import launch
from jaxopt2.ensemble.result import Ensemble
from jaxopt2.ensemble.simulate import simulate
from jaxopt2.problems.base import Problem


class Sweep(Ensemble):
    """An `Ensemble` with a leading axis for each keyword of `grid`, in order."""

    values: tuple[Array, ...]
    keywords: tuple[str, ...] = static()

    @property
    def grid(self) -> dict[str, Array]:
        return dict(zip(self.keywords, self.values))

    def best(self, name: str = "error", *, maximize: bool = False) -> dict[str, Any]:
        """The setting with the lowest mean of metric `name` at the last step, of those where no run diverged.

        For a score such as accuracy, set `maximize`.
        """
        mean = -self[name].mean if maximize else self[name].mean
        if mean.ndim != len(self.keywords) + 1:
            raise ValueError(f"metric {name!r} must be a scalar to rank the settings by")
        usable = ~np.any(self.diverged, axis=-1) & np.isfinite(mean[..., -1])
        if not usable.any():
            raise ValueError("every setting of the grid had a run that diverged")
        index = np.unravel_index(np.argmin(np.where(usable, mean[..., -1], np.inf)), usable.shape)
        return {keyword: values[i].item() for keyword, values, i in zip(self.keywords, self.values, index)}

    def at(self, **setting: float) -> Ensemble:
        """The runs at one setting of the grid, as in `runs.at(**runs.best())`."""
        if set(setting) != set(self.keywords):
            raise TypeError(f"at needs a value for each of {list(self.keywords)}, got {list(setting)}")
        index = tuple(_position(keyword, setting[keyword], values) for keyword, values in self.grid.items())
        grid, runs = self.diverged.shape, self.continuation.runs
        final, diverged, samples = jax.tree.map(lambda a: a[index], (self.final, self.diverged, self.samples))
        runs = jax.tree.map(lambda a: a.reshape(*grid, *a.shape[1:])[index], runs)
        return Ensemble(
            final, diverged, samples, self.continuation.replace(runs=runs), self.names, self.recorded
        )


def _position(keyword: str, value: float, values: Array) -> int:
    if not np.isclose(values[nearest := np.argmin(np.abs(values - value))], value, rtol=1e-6, atol=0):
        raise ValueError(
            f"{keyword} must be one of the grid's values, such as {values[nearest]}, got {value}"
        )
    return int(nearest)


def sweep(
    problem: Problem,
    make_optimizer: Callable[..., Optimizer],
    grid: Mapping[str, Any],
    x0: PyTree,
    **options: Any,
) -> Sweep:
    """`simulate` for `make_optimizer(**setting)` at every setting of `grid`, which is `{keyword: values}`.

    Run r sees the same rows at every setting, so differences between settings are paired. The values must be
    numbers, and reach `make_optimizer` as tracers. The options are `simulate`'s.

    >>> problem = jo.problems.least_squares([[1, -1], [1, 0], [1, 1], [1, 2]], [0, 1, 1, 3])
    >>> grid = {"learning_rate": [0.001, 0.03, 3.0]}
    >>> runs = jo.sweep(problem, jo.sgd, grid, [0, 0], steps=200, runs=100, x_star=[0.8, 0.9])
    >>> runs["error"].mean.shape, runs.best("error")
    ((3, 50), {'learning_rate': 0.03})
    """
    check_keywords(make_optimizer, "grid", grid)
    settings = {keyword: _axis(f"grid[{keyword!r}]", values) for keyword, values in grid.items()}
    # As given, so that `best` returns 0.03 and not its float32 neighbour.
    given = {k: settings[k] if is_traced(v) else np.asarray(v) for k, v in grid.items()}
    if not is_traced(given):  # let the factory check the extremes, which it cannot do on tracers
        for extreme in (np.min, np.max):
            optimizer = make_optimizer(
                **{keyword: extreme(values).item() for keyword, values in given.items()}
            )
            as_rule("the result of make_optimizer", optimizer)
    call = inspect.signature(simulate).bind(problem, make_optimizer, x0, **options)
    call.apply_defaults()
    runs = launch(problem, foreign(make_optimizer), settings, x0, **call.kwargs)
    return Sweep(**vars(runs), values=tuple(given.values()), keywords=tuple(given))


def _axis(name: str, values: Any) -> Array:
    axis = arrays.as_array(name, values)
    if axis.ndim != 1 or len(axis) == 0:
        raise ValueError(f"{name} must be a non-empty list of numbers, got shape {axis.shape}")
    return axis if isinstance(axis, jax.core.Tracer) else np.asarray(axis)


def check_keywords(make_optimizer: Any, name: str, keywords: Any) -> None:
    if not isinstance(keywords, Mapping) or not keywords:
        raise TypeError(
            f"{name} must be a non-empty dict keyed by keywords of make_optimizer, got {keywords!r}"
        )
    try:
        inspect.signature(checks.function("make_optimizer", make_optimizer)).bind(**keywords)
    except TypeError as error:
        raise TypeError(f"{name} does not fit make_optimizer: {error}") from error
