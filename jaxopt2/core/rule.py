"""The optimiser protocol: what drivers may ask of an algorithm without knowing its name."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, TypeAlias

import jax
import optax

from jaxopt2.core import settings
from jaxopt2.core.node import Node
from jaxopt2.core.tracing import foreign, holds_foreign_code, is_numeric, is_tracing
from jaxopt2.core.tree import PyTree

Optimizer: TypeAlias = optax.GradientTransformationExtraArgs

_started: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("started")


class Rule(Node):
    """An algorithm with its hyper-parameters. Calling it is optax's `update`."""

    def init(self, params: PyTree) -> PyTree:
        raise NotImplementedError

    def update(self, grads: PyTree, state: PyTree, params: PyTree, **extra: Any) -> tuple[PyTree, PyTree]:
        raise NotImplementedError

    def __call__(
        self, grads: PyTree, state: PyTree, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        with settings.own():
            if self.reads_extras or is_tracing() or holds_foreign_code(self) or not is_numeric(params):
                return self.update(grads, state, params, **extra)
            return _compiled_update(self, grads, state, params)

    @property
    def reads_extras(self) -> bool:
        """If not, an eager `update` can be one compiled call."""
        return True

    def unchained(self) -> "Rule":
        """This rule for a driver that applies its updates as they are, which may save it some work."""
        return self

    def optimizer(self) -> Optimizer:
        """The optax transformation, which is a pytree of the hyper-parameters."""
        return Optimizer(Init(self), self)  # type: ignore[arg-type]


@jax.jit
def _compiled_update(rule: Rule, grads: PyTree, state: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
    return rule.update(grads, state, params)


class Init(Node):
    rule: Rule

    @settings.own()
    def __call__(self, params: PyTree) -> PyTree:
        _started.get([]).append((self.rule, params))
        return self.rule.init(params)


@contextlib.contextmanager
def started() -> Iterator[list[tuple[Rule, PyTree]]]:
    """Our rules whose `init` is called meanwhile, as by a chain that hides them, each with its parameters."""
    token = _started.set([])
    try:
        yield _started.get()
    finally:
        _started.reset(token)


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
    if not isinstance(optimizer, optax.MultiSteps):  # which passes extras on, though its type does not say so
        optimizer = optax.with_extra_args_support(optimizer)
    return Wrapped(foreign(optimizer.init), foreign(optimizer.update))


def need_params(params: PyTree, method: str) -> None:
    if params is None:
        raise ValueError(f"{method} needs params: call update(grads, state, params)")
