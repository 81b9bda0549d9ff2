"""The optimiser protocol: what drivers may ask of an algorithm without knowing its name."""

from typing import Any, TypeAlias

import jax
import optax

from jaxopt2.core.node import Node
from jaxopt2.core.tracing import foreign, holds_foreign_code, is_numeric, is_tracing
from jaxopt2.core.tree import PyTree

Optimizer: TypeAlias = optax.GradientTransformationExtraArgs


class Rule(Node):
    """An algorithm with its hyper-parameters. Calling it is optax's `update`."""

    def init(self, params: PyTree) -> PyTree:
        raise NotImplementedError

    def update(self, grads: PyTree, state: PyTree, params: PyTree, **extra: Any) -> tuple[PyTree, PyTree]:
        raise NotImplementedError

    def __call__(
        self, grads: PyTree, state: PyTree, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        if self.reads_extras or is_tracing() or holds_foreign_code(self) or not is_numeric(params):
            return self.update(grads, state, params, **extra)
        return _compiled_update(self, grads, state, params)

    @property
    def reads_extras(self) -> bool:
        """If not, an eager `update` can be one compiled call."""
        return True

    def optimizer(self) -> Optimizer:
        """The optax transformation, which is a pytree of the hyper-parameters."""
        return Optimizer(Init(self), self)  # type: ignore[arg-type]


@jax.jit
def _compiled_update(rule: Rule, grads: PyTree, state: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
    return rule.update(grads, state, params)


class Init(Node):
    rule: Rule

    def __call__(self, params: PyTree) -> PyTree:
        return self.rule.init(params)


class Wrapped(Rule):
    """Any other optax transformation, as a rule."""

    start: Any
    step: Any

    def init(self, params: PyTree) -> PyTree:
        return self.start(params)

    def update(self, grads: PyTree, state: PyTree, params: PyTree, **extra: Any) -> tuple[PyTree, PyTree]:
        return self.step(grads, state, params, **extra)


def as_rule(name: str, optimizer: Any) -> Rule:
    if not (callable(getattr(optimizer, "init", None)) and callable(getattr(optimizer, "update", None))):
        hint = "; call the factory first" if callable(optimizer) else ""
        raise TypeError(f"{name} must be an optimiser such as jo.sgd(0.1), got {optimizer!r}{hint}")
    if isinstance(optimizer.init, Init) and isinstance(optimizer.update, Rule):
        return optimizer.update
    optimizer = optax.with_extra_args_support(optimizer)
    return Wrapped(foreign(optimizer.init), foreign(optimizer.update))


def need_params(params: PyTree, method: str) -> None:
    if params is None:
        raise ValueError(f"{method} needs params: call update(grads, state, params)")


def states_with(attribute: str, state: PyTree) -> list[Any]:
    """The outermost parts of a possibly wrapped or chained state that have `attribute`."""
    has = lambda node: hasattr(node, attribute)
    return [node for node in jax.tree.leaves(state, is_leaf=has) if has(node)]


def iterate(state: PyTree, params: PyTree) -> PyTree:
    """The point to report: the average, the point behind a look-ahead, or else `params` itself.

    Gradients are always taken at `params`. A state says what to report through a method
    `iterate(params)`, which is found inside `optax.chain` and other wrappers too.

    >>> optimizer = jo.averaged(jo.sgd(0.5))
    >>> x = jnp.array(4.0)
    >>> state = optimizer.init(x)
    >>> for _ in range(2):
    ...     updates, state = optimizer.update(x, state, x)
    ...     x = x + updates
    >>> float(x), float(jo.iterate(state, x))
    (1.0, 1.5)
    """
    for part in states_with("iterate", state):
        params = part.iterate(params)
    return params


def map_unmasked(function: Any, params: PyTree, *parts: PyTree) -> PyTree:
    """`tree.map` that keeps the parameters which `optax.masked` hides from a state."""
    apply = lambda x, first, *rest: x if isinstance(first, optax.MaskedNode) else function(x, first, *rest)
    return jax.tree.map(apply, params, *parts)
