"""Paths over contours, convergence histories, and the Wolfe conditions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core import arrays, checks
from jaxopt2.ensemble.result import Ensemble
from jaxopt2.plot import canvas
from jaxopt2.solve.result import History, Result


def _history(result: Any) -> History:
    if not isinstance(result, Result) or result.history is None:
        raise ValueError("a solve must be run with history=True to be plotted")
    return result.history


def paths(fun: Callable, items: Any, ax: Any = None) -> Any:
    """Contours of a function of two variables, under paths and clouds.

    `items` is one of these, a list, or a dict from label to one: a `Result` with a history, an array of
    points along a path, or an `Ensemble`, whose last points make a cloud.

    >>> fit = jo.minimize(jo.problems.rosenbrock, [-1.2, 1.0], history=True)
    >>> len(jo.plot.paths(jo.problems.rosenbrock, {"BFGS": fit}).lines)
    1
    """
    points = lambda item: (
        item.final if isinstance(item, Ensemble) else _history(item).x if isinstance(item, Result) else item
    )
    drawn = [
        (label, isinstance(item, Ensemble), np.asarray(points(item)))
        for label, item in canvas.labelled(items)
    ]
    if any(xy.ndim != 2 or xy.shape[1] != 2 for _, _, xy in drawn):
        raise ValueError("items must have parameters that are one vector of two numbers")
    ax, named = canvas.axes(ax), []
    for label, is_cloud, xy in drawn:
        style = (
            dict(linestyle="", marker=".", markersize=2, alpha=0.5)
            if is_cloud
            else dict(marker="o", markersize=2.5, linewidth=1)
        )
        (line,) = ax.plot(*xy.T, label=label, **style)
        named += [line] if label else []
    ax.margins(0.15)
    u, v = np.meshgrid(*(np.linspace(low, high, 150) for low, high in (ax.get_xlim(), ax.get_ylim())))
    heights = np.asarray(jax.lax.map(fun, jnp.stack([u.ravel(), v.ravel()], axis=1), batch_size=50)).reshape(
        u.shape
    )
    levels = np.unique(np.quantile(heights[np.isfinite(heights)], np.linspace(0.05, 0.97, 12) ** 2))
    ax.contour(u, v, heights, levels, colors="0.75", linewidths=0.6, linestyles="solid", zorder=0)
    ax.set(xlabel="x₁", ylabel="x₂")
    canvas.legend(ax, *named)
    return ax


def convergence(results: Any, ax: Any = None, *, x_star: Any = None) -> Any:
    """The gradient norm of each solve against the iteration or, given `x_star`, the distance to it.

    >>> jo.plot.convergence(jo.minimize(jo.problems.rosenbrock, [-1.2, 1.0], history=True)).get_ylabel()
    'gradient norm'
    """
    histories = [(label, _history(result)) for label, result in canvas.labelled(results)]
    ax, named = canvas.axes(ax), []
    for label, history in histories:
        values = history.grad_norm
        if x_star is not None:
            squares = jax.tree.map(
                lambda x, best: ((x - best) ** 2).reshape(len(x), -1).sum(1),
                history.x,
                arrays.as_params("x_star", x_star),
            )
            values = np.sqrt(sum(jax.tree.leaves(squares)))
        (line,) = ax.plot(np.where(values > 0, values, np.nan), label=label)
        named += [line] if label else []
    lengths = [len(history.value) for _, history in histories]
    if max(lengths) > 20 * min(lengths):
        ax.set_xscale("symlog", linthresh=1)
        ax.set_xlim(left=0)
    ax.set(yscale="log", xlabel="iteration", ylabel="gradient norm" if x_star is None else "‖x − x*‖")
    canvas.legend(ax, *named)
    return ax


def wolfe(
    fun: Callable,
    x: Any,
    direction: Any = None,
    ax: Any = None,
    *,
    c1: float = 0.1,
    c2: float = 0.9,
    strong: bool = False,
    longest: float = 1.0,
) -> Any:
    """φ(η) = f(x + η·direction) up to `longest`, with the steps that meet each Wolfe condition.

    The direction is −∇f unless given.

    >>> jo.plot.wolfe(lambda x: x**2, 1.0).get_xlabel()
    'step η'
    """
    x = arrays.as_params("x", x)
    d = (
        jax.tree.map(jnp.negative, jax.grad(fun)(x))
        if direction is None
        else arrays.as_params("direction", direction)
    )
    eta = np.linspace(0, checks.positive("longest", longest), 600)
    phi = lambda eta: fun(jax.tree.map(lambda x, d: x + eta * d, x, d))
    values, slopes = map(np.asarray, jax.vmap(jax.value_and_grad(phi))(eta))
    if not slopes[0] < 0:
        raise ValueError("direction must point downhill from x")
    ceiling = values[0] + c1 * eta * slopes[0]
    flat = (slopes >= c2 * slopes[0]) & (not strong or slopes <= -c2 * slopes[0])
    ax = canvas.axes(ax)
    ax.plot(eta, values, label="φ(η)")
    ax.plot(eta, ceiling, "--", color="0.4", label="φ(0) + c₁ηφ′(0)")
    band = dict(transform=ax.get_xaxis_transform(), linewidth=0)
    ax.fill_between(eta, 0.03, 0.05, values <= ceiling, color="C1", label="sufficient decrease", **band)
    ax.fill_between(eta, 0, 0.02, flat, color="C4", label="curvature", **band)
    ax.fill_between(eta, 0, 1, (values <= ceiling) & flat, color="C2", alpha=0.15, label="both", **band)
    ax.locator_params(axis="x", nbins=5)
    fall = values[0] - np.nanmin(values)
    ax.set(
        xlabel="step η",
        ylabel="f(x + ηp)",
        ylim=(values[0] - 1.25 * fall, values[0] + 0.9 * fall) if fall > 0 else None,
    )
    canvas.legend(ax)
    return ax
