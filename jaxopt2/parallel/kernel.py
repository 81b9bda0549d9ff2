"""The work that `parallel.run` spreads out."""

import jax
import jax.numpy as jnp

from jaxopt2.core.node import Node
from jaxopt2.core.tree import Array, PyTree


class Kernel(Node):
    """A pure computation on a tile of independent lanes.

    Every leaf of `lanes` and of the state has the lanes as its leading axis. A kernel holds no foreign
    code (see `core.tracing`), so its tree structure identifies its compiled program.
    """

    def init(self, lanes: PyTree) -> PyTree:
        raise NotImplementedError

    def advance(self, lanes: PyTree, state: PyTree, budget: Array) -> tuple[PyTree, Array]:
        """Do about `budget` units of work. Return the state and the work left, which is 0 at the end.

        How the work is split between calls must not change a single bit of the results.
        """
        raise NotImplementedError

    def results(self, state: PyTree) -> PyTree:
        """The leaves of the final state that are worth keeping."""
        return state

    def finish(self, lanes: PyTree) -> PyTree:
        """The final state, in one traceable piece."""
        return self.advance(lanes, self.init(lanes), jnp.int32(2**31 - 1))[0]

    def complete(self, lanes: PyTree) -> PyTree:
        """The results, in one piece that can be traced and differentiated."""
        raise NotImplementedError


def varying_axes(function: object, lanes: PyTree) -> PyTree:
    """For each output leaf of `function(lane)`: 0 if it depends on the lane, else None.

    Keeping lane-independent values (a step count, a rate) out of `vmap` computes them once per tile.
    """
    found = []

    @jax.custom_batching.custom_vmap
    def probe(value: PyTree) -> PyTree:
        return value

    @probe.def_vmap
    def record(_: int, batched: list[PyTree], value: PyTree) -> tuple[PyTree, PyTree]:
        found.append(batched[0][1])
        return value, batched[0]

    jax.eval_shape(jax.vmap(lambda lane: probe((lane, function(lane)))), lanes)  # type: ignore[operator]
    return jax.tree.map(lambda batched: 0 if batched else None, found[-1])
