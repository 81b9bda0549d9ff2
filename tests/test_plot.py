import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxopt2 as jo
from tests.references import TINY_STAR, tiny


def runs(rate, **options):
    return jo.simulate(tiny(), jo.sgd(rate), [0, 0], steps=500, runs=20, x_star=TINY_STAR, **options)


def legend(ax):
    ax.figure.draw_without_rendering()
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_draws_each_mean_on_the_given_axes():
    ax, ensembles = Figure().subplots(), [runs(0.01), runs(0.05)]
    assert jo.plot.expected_error(ensembles, ax=ax) is ax
    assert (ax.get_xscale(), ax.get_yscale(), len(ax.collections)) == ("log", "log", 2)
    for line, ensemble in zip(ax.lines, ensembles, strict=True):
        np.testing.assert_array_equal(line.get_ydata(), ensemble["error"].mean[1:])


def test_text_stays_text_and_divergence_is_shown():
    name = r"cost in $ per \frac{$"
    ax = jo.plot.expected_error({"_a": runs(0.01, metrics={name: np.sum})}, Figure().subplots(), metric=name)
    jo.plot.expected_error({"$5 to $6^": runs(2.0)}, ax)
    assert legend(ax) == ["_a", r"\$5 to \$6^ (20 of 20 runs diverged)"]


def test_a_missing_metric_says_what_to_do():
    with pytest.raises(KeyError, match="x_star"):
        jo.plot.expected_error(jo.simulate(tiny(), jo.sgd(0.1), [0, 0], steps=1, runs=2))
