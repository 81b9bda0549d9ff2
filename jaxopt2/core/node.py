"""Immutable records that are pytrees."""

import copy
import dataclasses
from typing import Any, Self, dataclass_transform

import jax


def static(**kwargs: Any) -> Any:
    """Declare a field that is part of the compiled program, not an argument of it."""
    return dataclasses.field(metadata={"static": True}, **kwargs)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
class Node:
    """Base of frozen dataclasses that are pytrees.

    JAX rebuilds a node without calling `__init__`, so a constructor is free to check its input.
    """

    def __init_subclass__(cls) -> None:
        own = vars(cls)
        record: Any = dataclasses.dataclass(frozen=True, eq=False, repr=False, init="__init__" not in own)(
            cls
        )
        fields = dataclasses.fields(record)
        fixed = [f.name for f in fields if f.metadata.get("static")]
        moving = [f.name for f in fields if not f.metadata.get("static")]

        def flatten(node: Node) -> tuple[list[Any], tuple[Any, ...]]:
            values = vars(node)
            return [values[name] for name in moving], tuple([values[name] for name in fixed])

        def unflatten(statics: tuple[Any, ...], children: Any) -> Node:
            node = object.__new__(cls)
            vars(node).update(zip(fixed + moving, (*statics, *children)))
            return node

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"
        )

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed."""
        node = copy.copy(self)
        vars(node).update(changes)
        return node
