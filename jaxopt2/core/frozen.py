"""Any optimiser, made safe to key compiled code on."""

from typing import Any

import jax
from jax.tree_util import Partial

from jaxopt2.core import tree
from jaxopt2.core.node import Node
from jaxopt2.core.rule import Rule, as_rule, iterate
from jaxopt2.core.tracing import Traced, holds_foreign_code, trace
from jaxopt2.core.tree import Array, PyTree


class Frozen(Node):
    """`init(setting, params)` and `update(setting, grads, state, params, value, value_fn)`.

    Both are free of foreign code. A setting holds the hyper-parameters that differ between lanes, and
    `value_fn` is a callable pytree.
    """

    init: Any
    update: Any

    @classmethod
    def of(cls, source: Any, setting: PyTree, params: PyTree, value_fn: Any) -> "Frozen":
        """From a rule, or from a factory of optimisers. The other arguments only give shapes."""
        init, update = Partial(_init, source), Partial(_update, source)
        if not holds_foreign_code(source):
            return cls(init, update)
        traced_init = trace(init, setting, params)
        state, value = traced_init.code.output, _value.eval_shape(value_fn, params)
        return cls(traced_init, trace(update, setting, params, state, params, value, value_fn))

    def behaviour(self, setting: PyTree, params: PyTree, value_fn: Any) -> Traced:
        """How far three updates move. That identifies an optimiser, whatever its state's layout."""

        def moved(setting: PyTree, x0: PyTree, value: Array, value_fn: Any) -> PyTree:
            def update(_: int, carry: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
                x, state = carry
                updates, state = self.update(setting, x, state, x, value, value_fn)
                return tree.add(x, updates), state

            x, state = jax.lax.fori_loop(0, 3, update, (x0, self.init(setting, x0)))
            return tree.subtract(iterate(state, x), x0)

        return trace(moved, setting, params, _value.eval_shape(value_fn, params), value_fn)


@jax.jit
def _value(value_fn: Any, params: PyTree) -> Array:
    return value_fn(params)


def _rule(source: Any, setting: PyTree) -> Rule:
    return source if isinstance(source, Rule) else as_rule("the result of make_optimizer", source(**setting))


def _init(source: Any, setting: PyTree, params: PyTree) -> PyTree:
    return tree.strengthen(_rule(source, setting).init(params))


def _update(
    source: Any, setting: PyTree, grads: PyTree, state: PyTree, params: PyTree, value: Array, value_fn: Any
) -> tuple[PyTree, PyTree]:
    extra = dict(value=value, grad=grads, value_fn=value_fn)
    updates, new = _rule(source, setting).update(grads, state, params, **extra)
    return updates, tree.cast_like(new, state)
