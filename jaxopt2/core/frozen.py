"""Any optimiser, made safe to key compiled code on."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
from jax.tree_util import Partial

from jaxopt2.core import checks, conventions, settings, tree
from jaxopt2.core.cache import Jitted
from jaxopt2.core.node import Node
from jaxopt2.core.rule import Rule, as_rule
from jaxopt2.core.tracing import holds_foreign_code, trace
from jaxopt2.core.tree import Array, PyTree


class Frozen(Node):
    """`init(setting, params)`, `update(setting, grads, state, params, value, value_fn)` and `iterate(state, params)`.

    All are free of foreign code. A setting holds the hyper-parameters that differ between lanes, and
    `value_fn` is a callable pytree.
    """

    init: Any
    update: Any
    iterate: Any

    @classmethod
    def of(cls, name: str, source: Any, setting: PyTree, params: PyTree, value_fn: Any) -> "Frozen":
        """From the argument `name`: a rule, or a factory of optimisers. The other arguments only give shapes."""
        init, update, iterate = Partial(_init, source), Partial(_update, source), Partial(conventions.iterate)
        if not holds_foreign_code(source):
            return cls(init, update, iterate)
        with settings.own():
            with _naming(name, None):
                traced_init = trace(init, setting, params)
            state, value = traced_init.code.output, _value.eval_shape(value_fn, params)
            with _naming(name, state):
                traced_update = trace(update, setting, params, state, params, value, value_fn)
                reports = conventions.reporters(state)
                return cls(traced_init, traced_update, trace(iterate, state, params) if reports else iterate)


@contextmanager
def _naming(name: str, state: PyTree) -> Iterator[None]:
    """Say which optimiser cannot be traced. Its state is all that has a name."""
    try:
        yield
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        kinds = re.findall(r"\[(?!Empty)(\w+)State\]", str(jax.tree.structure(state)))
        label = ", ".join(dict.fromkeys(kinds))
        cause = str(error).partition("\n")[0]
        exception = TypeError if isinstance(error, TypeError) else ValueError
        raise exception(f"{name}{f' ({label})' if label else ''} cannot be run here: {cause}") from error


@Jitted
def _value(value_fn: Any, params: PyTree) -> Array:
    return value_fn(params)


def _rule(source: Any, setting: PyTree) -> Rule:
    return source if isinstance(source, Rule) else as_rule("the result of make_optimizer", source(**setting))


def _init(source: Any, setting: PyTree, params: PyTree) -> PyTree:
    return tree.strengthen(conventions.init(_rule(source, setting), params))


def _update(
    source: Any, setting: PyTree, grads: PyTree, state: PyTree, params: PyTree, value: Array, value_fn: Any
) -> tuple[PyTree, PyTree]:
    rule = _rule(source, setting).unchained()
    updates, new = conventions.update(rule, grads, state, params, value, value_fn)
    checks.same_shape("its updates", updates, "x0", params)
    checks.same_shape("its new state", new, "its first", state)
    return updates, tree.cast_like(new, state)
