"""Which inputs the values in a jaxpr depend on, by position."""

from collections.abc import Iterator
from typing import Any

from jax.extend import core

DRAWS = ("random_bits", "random_gamma")
SUMS = ("add", "sub", "neg", "reduce_sum", "convert_element_type")
Sources = frozenset[int]


def equations(jaxpr: Any) -> Iterator[Any]:
    """At every depth."""
    for eqn in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from equations(inner)


def is_random(eqn: Any) -> bool:
    """Whether it draws random numbers, at any depth."""
    inner = (part for jaxpr in core.jaxprs_in_params(eqn.params) for part in equations(jaxpr))
    return any(part.primitive.name in DRAWS for part in (eqn, *inner))


class Flow:
    def __init__(self, jaxpr: Any, inputs: list[Sources] | None = None):
        inputs = [Sources([i]) for i in range(len(jaxpr.invars))] if inputs is None else inputs
        self.jaxpr = jaxpr
        # A branch or body takes the last operands.
        self.known = dict(zip(reversed(jaxpr.invars), reversed(inputs)))
        self.draws: list[Sources] = []  # of the key of each random draw
        for eqn in jaxpr.eqns:
            operands = list(map(self.sources, eqn.invars))
            parts = [Flow(part, operands) for part in core.jaxprs_in_params(eqn.params)]
            self.draws += operands[:1] if eqn.primitive.name in DRAWS else []
            self.draws += [draw for part in parts for draw in part.draws]
            parts = [part for part in parts if len(part.jaxpr.outvars) == len(eqn.outvars)]
            for i, var in enumerate(eqn.outvars):
                inner = [part.sources(part.jaxpr.outvars[i]) for part in parts]
                self.known[var] = Sources().union(*(inner or operands))

    def sources(self, atom: Any) -> Sources:
        return Sources() if isinstance(atom, core.Literal) else self.known.get(atom, Sources())

    def terms(self, position: int) -> list[Any]:
        """The variables that the output is a weighted sum of, as a function of one input."""
        makers = {var: eqn for eqn in self.jaxpr.eqns for var in eqn.outvars}

        def summands(eqn: Any) -> list[Any]:
            name, moving = eqn.primitive.name, [atom for atom in eqn.invars if position in self.sources(atom)]
            is_scaled = (name == "mul" and len(moving) == 1) or (name == "div" and moving == eqn.invars[:1])
            return moving if is_scaled or name in SUMS else []

        found, waiting = set[Any](), [atom for atom in self.jaxpr.outvars if position in self.sources(atom)]
        while waiting:
            var = waiting.pop()
            parts = summands(makers[var]) if var in makers and self.sources(var) != {position} else []
            waiting += parts
            found |= set() if parts else {var}
        return list(found)
