"""Distances d(u, x) for `jo.proximal_point`. Any function of two pytrees will do; ‖u − x‖² is the default."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt2.core import checks, tree
from jaxopt2.core.flat import Layout
from jaxopt2.core.node import Node
from jaxopt2.core.tracing import foreign, trace_loss
from jaxopt2.core.tree import Array, PyTree

__all__ = ["bregman", "entropy"]


class Distance(Node):
    """d(u, x), with coordinates w for u in which the inner problem has no constraints."""

    function: Any = None

    def guess(self, x: Array, step: Array) -> Array:
        """Where the inner solve starts, given the explicit step."""
        return x

    def locate(self, w: Array, x: Array, layout: Layout) -> tuple[Array, Array]:
        """u and d(u, x)."""
        if self.function is None:
            return w, jnp.sum((w - x) ** 2)
        return w, self.function(layout.unravel(w), layout.unravel(x))

    def traced(self, params: PyTree) -> "Distance":
        if self.function is None:
            return self
        return self.replace(function=trace_loss("distance", self.function, params, params))


class Entropy(Distance):
    """u ∝ x·exp(w)."""

    def guess(self, x: Array, step: Array) -> Array:
        return jnp.clip(step - jnp.max(step), -20)  # the mirror descent step, short of where it saturates

    def locate(self, w: Array, x: Array, layout: Layout) -> tuple[Array, Array]:
        shift = jax.nn.logsumexp(w, b=x)
        w = w - shift
        u = jnp.where(x > 0, x * jnp.exp(jnp.where(x > 0, w, 0)), 0)
        return u, 2 * jnp.sum(u * w) + shift**2  # u ignores a shift of w, so the last term pins it


def bregman(psi: Callable[[PyTree], Array]) -> Distance:
    """Twice the Bregman divergence ψ(u) − ψ(x) − ∇ψ(x)ᵀ(u − x), so that ∇ψ(x⁺) = ∇ψ(x) − η∇f(x⁺).

    >>> step = jo.proximal_point(1.0, jo.distances.bregman(lambda x: -jnp.log(x)))
    >>> round(float(jo.minimize(lambda x: x, 1.0, step, max_steps=1).x), 4)
    0.5
    """
    checks.function("psi", psi)

    def distance(u: PyTree, x: PyTree) -> Array:
        value, slope = jax.jvp(psi, (x,), (tree.subtract(u, x),))
        return 2 * (psi(u) - value - slope)

    return Distance(foreign(distance))


def entropy() -> Distance:
    """Twice the Kullback–Leibler divergence, which keeps x on the simplex: x⁺ ∝ x·exp(−η∇f(x⁺)).

    >>> step = jo.proximal_point(1.0, jo.distances.entropy())
    >>> fit = jo.minimize(lambda x: x @ jnp.array([1.0, 2, 3]), jnp.ones(3) / 3, step, max_steps=1)
    >>> [round(float(p), 3) for p in fit.x]
    [0.665, 0.245, 0.09]
    """
    return Entropy()
