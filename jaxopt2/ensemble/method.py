"""An optimiser as the simulation kernel calls it."""

from typing import Any

import jax
from jax.tree_util import Partial

from jaxopt2.core import tree
from jaxopt2.core.node import Node
from jaxopt2.core.rule import Rule, as_rule
from jaxopt2.core.tracing import holds_foreign_code, trace
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.problems.base import Batch


class Method(Node):
    """`init(setting, params)` and `update(setting, grads, state, params, value, batch)`.

    Both are free of foreign code. A setting holds the hyper-parameters that differ between lanes.
    """

    init: Any
    update: Any

    @classmethod
    def of(cls, source: Any, setting: PyTree, params: PyTree, batch: Batch) -> "Method":
        """From a rule, or from a factory of optimisers. The other arguments only give shapes."""
        init, update = Partial(_init, source), Partial(_update, source)
        if not holds_foreign_code(source):
            return cls(init, update)
        traced_init = trace(init, setting, params)
        value = _value.eval_shape(batch, params)
        return cls(traced_init, trace(update, setting, params, traced_init.code.output, params, value, batch))


@jax.jit
def _value(batch: Batch, params: PyTree) -> Array:
    return batch(params)


def _rule(source: Any, setting: PyTree) -> Rule:
    return source if isinstance(source, Rule) else as_rule("the result of make_optimizer", source(**setting))


def _init(source: Any, setting: PyTree, params: PyTree) -> PyTree:
    return tree.strengthen(_rule(source, setting).init(params))


def _update(
    source: Any, setting: PyTree, grads: PyTree, state: PyTree, params: PyTree, value: Array, batch: Batch
) -> tuple[PyTree, PyTree]:
    updates, new = _rule(source, setting).update(
        grads, state, params, value=value, grad=grads, value_fn=batch
    )
    return updates, tree.cast_like(new, state)
