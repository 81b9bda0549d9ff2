"""Means and variances over the runs, gathered wave by wave in place of the samples."""

from typing import NamedTuple

import numpy as np

from jaxopt2.core.node import Node, static
from jaxopt2.core.tracing import is_traced
from jaxopt2.core.tree import Array


class Moments(Node):
    mean: Array
    squares: Array  # the sum of the squared deviations from it
    runs: int = static()


class Groups(NamedTuple):
    """The moments of groups of runs, a row for each. Rows of one setting are neighbours."""

    setting: Array
    runs: Array
    mean: Array
    squares: Array

    @classmethod
    def of(cls, samples: Array, first: int, runs: int) -> "Groups":
        """From the samples of the lanes from `first` on, where every `runs` lanes are one setting."""
        if is_traced(samples):  # all the lanes at once
            grouped = samples.reshape(-1, runs, *samples.shape[1:])
            return cls(None, None, grouped.mean(1), runs * grouped.var(1))
        lanes = first + np.arange(len(samples))
        return cls(lanes // runs, np.ones_like(lanes), samples, 0.0).pooled()

    def pooled(self) -> "Groups":
        """With one row for each setting, in float64."""
        settings, starts, group = np.unique(self.setting, return_index=True, return_inverse=True)
        column, runs = (-1,) + (1,) * (self.mean.ndim - 1), np.add.reduceat(self.runs, starts)
        weights = self.runs.astype(float).reshape(column)
        with np.errstate(invalid="ignore", over="ignore"):
            mean = np.add.reduceat(weights * self.mean, starts) / runs.reshape(column)
            squares = np.add.reduceat(self.squares + weights * np.abs(self.mean - mean[group]) ** 2, starts)
        return Groups(settings, runs, mean, squares)

    def mean_over(self, lanes: np.ndarray) -> Array:
        """Of neighbours that make up whole groups of one setting: one row, in float32 as the samples may be."""
        first, last = np.searchsorted(np.cumsum(self.runs), lanes[[0, -1]], "right")
        with np.errstate(over="ignore"):
            return Groups(*(a[first : last + 1] for a in self)).pooled().mean.real.astype(np.float32)

    def moments(self, runs: int) -> Moments:
        """Of all the `runs` of each setting."""
        whole = self if self.setting is None else self.pooled()
        return Moments(whole.mean, whole.squares, runs)
