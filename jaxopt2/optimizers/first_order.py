"""The general momentum and adaptive forms, and the named methods that are settings of them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt2.core import checks, loops, tree
from jaxopt2.core.conventions import map_tracked
from jaxopt2.core.node import Node, static
from jaxopt2.core.rule import Optimizer, Rule
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.schedules import Rate, as_rate, rate_at


class FirstOrderState(NamedTuple):
    """A field is None unless the method's settings need it."""

    updates: Array  # how many so far
    velocity: PyTree  # m
    squares: PyTree  # v
    heading: None = None  # of a look-ahead, as is the next. Saved states have these fields
    lead: None = None


class LookAheadState(NamedTuple):
    """The params are x + γ(x − `behind`). That gives x from where they really are, whatever later links did.

    If `update` was not shown them, they are taken to be `lead` times the heading ahead of x.
    """

    updates: Array
    velocity: PyTree
    squares: PyTree
    heading: PyTree  # m / D, where that differs from m
    lead: Array
    behind: PyTree  # the last x
    pull: Array  # γ / (1 + γ)

    def iterate(self, params: PyTree) -> PyTree:
        point = lambda y, behind, heading: y + self.pull * (behind - y) + self.lead * heading
        return map_tracked(
            point, params, self.behind, self.velocity if self.heading is None else self.heading
        )


def _debiasing(decay: Array, k: Array) -> Array:
    """1 / (1 − decayᵏ), free of cancellation for a decay near 1."""
    return -1 / jnp.expm1(k * jnp.log1p(decay - 1))


class Scaling(Node):
    """The diagonal matrix D of the adaptive form."""

    decay: Array | None
    initial: Array
    eps: Array
    eps_in_sqrt: bool = static()

    def accumulate(self, squares: Array, grad: Array) -> Array:
        square = (grad * jnp.conj(grad)).real
        return squares + square if self.decay is None else self.decay * squares + (1 - self.decay) * square

    def divide(self, heading: Array, squares: Array) -> Array:
        root = tree.root(squares + self.eps) if self.eps_in_sqrt else tree.root(squares) + self.eps
        return heading / jnp.where(root == 0, 1, root)  # with eps = 0, a zero gradient is no step


class FirstOrder(Rule):
    learning_rate: Rate
    momentum: Rate | None = None
    lookahead: Rate | None = None
    scaling: Scaling | None = None
    debias: bool = static(default=False)
    is_nesterov: bool = static(default=False)  # the look-ahead is the momentum, and nothing is scaled
    ignores_params: bool = static(default=False)  # since the heading tells where they are

    reads_extras = False

    @property
    def is_scheduled(self) -> bool:
        return any(map(callable, (self.learning_rate, self.momentum, self.lookahead)))

    def unchained(self) -> Rule:
        return self.replace(ignores_params=not self.is_scheduled)

    def init(self, params: PyTree) -> FirstOrderState | LookAheadState:
        counted = self.debias or self.is_scheduled
        scaling = self.scaling
        # Half precision can neither hold eps nor register a decay of 0.999, so the moments are wider.
        zeros = lambda: jax.tree.map(lambda x: jnp.zeros_like(x, tree.working_dtype(x)), params)
        moments = (
            jnp.zeros((), jnp.int32) if counted else None,
            None if self.momentum is None else zeros(),
            scaling and jax.tree.map(lambda z: (z.real + scaling.initial).astype(z.real.dtype), zeros()),
        )
        if self.lookahead is None:
            return FirstOrderState(*moments)
        behind = jax.tree.map(lambda x: jnp.array(x, tree.working_dtype(x)), params)
        return LookAheadState(
            *moments, scaling and zeros(), jnp.zeros((), float), behind, jnp.zeros((), float)
        )

    def update(self, grads: PyTree, state: Any, params: PyTree, **_: Any) -> tuple[PyTree, PyTree]:
        t, params = state.updates, None if self.ignores_params else params
        k = None if t is None else optax.safe_increment(t)
        rate = rate_at(self.learning_rate, t)
        heading = wide = jax.tree.map(lambda g: jnp.asarray(g, tree.working_dtype(g)), grads)
        velocity = squares = None

        behind = getattr(state, "behind", None)
        if self.lookahead is not None and params is not None:
            behind = state.iterate(_tracked(params, behind))
            heading = wide = loops.after(behind, wide)

        if self.momentum is not None:
            beta = rate_at(self.momentum, t)
            weight = 1 - beta if self.debias else 1
            velocity = jax.tree.map(lambda m, g: beta * m + weight * g, state.velocity, wide)
            heading = velocity = tree.cast_like(velocity, state.velocity)
            if self.debias:
                heading = tree.scale(_debiasing(beta, k), velocity)

        if self.scaling is not None:
            squares = tree.cast_like(
                jax.tree.map(self.scaling.accumulate, state.squares, wide), state.squares
            )
            corrected = self.debias and self.scaling.decay is not None
            mean_squares = tree.scale(_debiasing(self.scaling.decay, k), squares) if corrected else squares
            heading = tree.cast_like(jax.tree.map(self.scaling.divide, heading, mean_squares), heading)

        if self.lookahead is None:
            return tree.cast_like(tree.scale(-rate, heading), grads), FirstOrderState(k, velocity, squares)

        # Undo one look-ahead, make the next.
        last, gamma = (rate_at(self.lookahead, t), rate_at(self.lookahead, k))
        if self.is_nesterov:  # the same without the old velocity, which can then be overwritten
            step = jax.tree.map(lambda new, g: gamma * new + g, heading, wide)
        else:
            before = state.velocity if state.heading is None else state.heading
            step = jax.tree.map(lambda new, old: (1 + gamma) * new - last * old, heading, before)
        lead, pull = (gamma * rate, 0) if params is None else (0, gamma / (1 + gamma))
        lead, pull = (jnp.asarray(factor, state.lead.dtype) for factor in (lead, pull))
        new = LookAheadState(
            k, velocity, squares, None if state.heading is None else heading, lead, behind, pull
        )
        return tree.cast_like(tree.scale(-rate, step), grads), new


def _tracked(params: PyTree, like: PyTree) -> PyTree:
    """In the dtypes of `like`, and without any leaves of a model that are not parameters."""
    convert = lambda model, x: None if model is None else jnp.asarray(x, model.dtype)
    return jax.tree.map(convert, like, params, is_leaf=lambda model: model is None)


def _general(learning_rate: Rate, momentum: Rate | None, lookahead: Rate | None) -> FirstOrder:
    if lookahead is not None and momentum is None:
        raise ValueError("lookahead needs a momentum")
    return FirstOrder(
        as_rate("learning_rate", learning_rate),
        None if momentum is None else as_rate("momentum", momentum, high=1),
        None if lookahead is None else as_rate("lookahead", lookahead),
    )


def momentum(learning_rate: Rate, momentum: Rate | None = None, lookahead: Rate | None = None) -> Optimizer:
    """The general momentum form: m ← βm + ∇g(x + γd), then x ← x − αm, where d is the last step.

    α is `learning_rate`, β `momentum` and γ `lookahead`. Each is a number or a schedule, and None
    switches its term off. With a look-ahead, `params` hold x + γd and `jo.iterate` gives x.

    >>> optimizer = jo.momentum(0.1, momentum=0.9, lookahead=0.5)
    >>> updates, state = optimizer.update(jnp.array(1.0), optimizer.init(jnp.array(0.0)))
    >>> round(float(updates), 3), round(float(jo.iterate(state, updates)), 3)
    (-0.15, -0.1)
    """
    return _general(learning_rate, momentum, lookahead).optimizer()


def adaptive(
    learning_rate: Rate,
    momentum: Rate | None = None,
    lookahead: Rate | None = None,
    *,
    decay: float | None = None,
    initial_squares: float = 0.0,
    eps: float = 1e-8,
    eps_in_sqrt: bool = False,
    debias: bool = False,
) -> Optimizer:
    """The general adaptive form: `jo.momentum` with the step x ← x − αm / (√v + eps).

    v starts at `initial_squares`. It is the sum of the squared gradients or, given a `decay`, their
    moving average. `debias` makes m a moving average too and corrects both for their start at zero.

    >>> optimizer = jo.adaptive(0.1, eps=0.0)  # the textbook AdaGrad
    >>> updates, _ = optimizer.update(jnp.array([0.0, -5.0]), optimizer.init(jnp.zeros(2)))
    >>> bool(jnp.allclose(updates, jnp.array([0.0, 0.1])))
    True
    """
    if debias and callable(momentum):
        raise ValueError("debias needs a constant momentum, not a schedule")
    scaling = Scaling(
        None if decay is None else checks.number("decay", decay, 0, 1),
        checks.number("initial_squares", initial_squares, 0),
        checks.number("eps", eps, 0),
        bool(eps_in_sqrt),
    )
    return (
        _general(learning_rate, momentum, lookahead).replace(scaling=scaling, debias=bool(debias)).optimizer()
    )


def sgd(learning_rate: Rate) -> Optimizer:
    """Stochastic gradient descent: x ← x − α∇g(x).

    >>> optimizer = jo.sgd(0.5)
    >>> float(optimizer.update(jnp.array(2.0), optimizer.init(jnp.array(1.0)))[0])
    -1.0
    """
    return _general(learning_rate, None, None).optimizer()


def heavy_ball(learning_rate: Rate, momentum: Rate) -> Optimizer:
    """Polyak's heavy ball: x ← x − α∇g(x) + βd, where d is the last step.

    >>> optimizer = jo.heavy_ball(1.0, 0.5)
    >>> _, state = optimizer.update(jnp.array(1.0), optimizer.init(jnp.array(0.0)))
    >>> float(optimizer.update(jnp.array(1.0), state)[0])
    -1.5
    """
    return _general(learning_rate, momentum, None).optimizer()


def nesterov(learning_rate: Rate, momentum: Rate) -> Optimizer:
    """Nesterov's method: x ← x − α∇g(x + βd) + βd. `params` hold x + βd, and `jo.iterate` gives x.

    >>> optimizer = jo.nesterov(1.0, 0.5)
    >>> updates, state = optimizer.update(jnp.array(1.0), optimizer.init(jnp.array(0.0)))
    >>> float(updates), float(jo.iterate(state, updates))
    (-1.5, -1.0)
    """
    return _general(learning_rate, momentum, momentum).replace(is_nesterov=momentum is not None).optimizer()


def adagrad(learning_rate: Rate, initial_accumulator_value: float = 0.1, eps: float = 1e-7) -> Optimizer:
    """AdaGrad: v ← v + ∇g², x ← x − α∇g / √(v + eps). The defaults are optax's.

    >>> optimizer = jo.adagrad(1.0, initial_accumulator_value=9.0)
    >>> round(float(optimizer.update(jnp.array(4.0), optimizer.init(jnp.array(0.0)))[0]), 3)
    -0.8
    """
    initial = checks.number("initial_accumulator_value", initial_accumulator_value, 0)
    return adaptive(learning_rate, initial_squares=initial, eps=eps, eps_in_sqrt=True)


def rmsprop(
    learning_rate: Rate, decay: float = 0.9, eps: float = 1e-8, eps_in_sqrt: bool = True
) -> Optimizer:
    """RMSProp: v ← ρv + (1 − ρ)∇g², x ← x − α∇g / √(v + eps), with ρ = `decay`. The defaults are optax's.

    >>> optimizer = jo.rmsprop(1.0, decay=0.75)
    >>> round(float(optimizer.update(jnp.array(4.0), optimizer.init(jnp.array(0.0)))[0]), 3)
    -2.0
    """
    return adaptive(learning_rate, decay=decay, eps=eps, eps_in_sqrt=eps_in_sqrt)


def adam(learning_rate: Rate, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8) -> Optimizer:
    """Adam: x ← x − αm̂ / (√v̂ + eps), where m̂ and v̂ are debiased moving averages of ∇g and ∇g².

    >>> optimizer = jo.adam(0.1)
    >>> round(float(optimizer.update(jnp.array(4.0), optimizer.init(jnp.array(0.0)))[0]), 3)
    -0.1
    """
    b1, b2 = checks.number("b1", b1, 0, 1), checks.number("b2", b2, 0, 1)
    return adaptive(learning_rate, b1, decay=b2, eps=eps, debias=True)
