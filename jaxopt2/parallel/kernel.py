"""The work that `parallel.run` spreads out."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core.node import Node
from jaxopt2.core.tree import Array, PyTree

WITNESSES, OUTLIERS = 16, 4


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

    def unconcluded(self, state: PyTree) -> Array | None:
        """The lanes of a final state that need `conclude`. That is rare, so it is compiled only then."""
        return None

    def conclude(self, lanes: PyTree, state: PyTree) -> PyTree:
        return state

    def results(self, state: PyTree) -> PyTree:
        """The leaves of the final state that are worth keeping."""
        return state

    def finish(self, lanes: PyTree) -> PyTree:
        """The final state, in one traceable piece."""
        return self.conclude(lanes, self.advance(lanes, self.init(lanes), jnp.int32(2**31 - 1))[0])

    def complete(self, lanes: PyTree) -> PyTree:
        """The results, in one piece that can be traced and differentiated."""
        raise NotImplementedError

    # The rest serves checkpoints, whose `stored` value is a state or results on the host.

    def unplanned(self) -> Self:
        """The same computation, without the choices that suit it to a machine."""
        raise NotImplementedError

    def for_replay(self, state: PyTree | None) -> Self:
        """A kernel that ends as far along as a stored `state` is, or else where this one does."""
        raise NotImplementedError

    def is_consistent(self, lanes: PyTree, stored: PyTree) -> bool:
        """Any check that is cheap enough for every lane."""
        return True

    def witnesses(self, stored: PyTree, count: int) -> list[np.ndarray]:
        """Which of `count` stored lanes to replay, and which together."""
        return [spread_over(count)]

    def evidence(self, stored: PyTree, lanes: np.ndarray) -> dict[str, PyTree]:
        """Floating-point arrays that show what these lanes have computed, along a leading axis.

        "params", if they are kept, are one matrix. Any "counts" need agree only roughly.
        """
        raise NotImplementedError

    def reviewed(self, lanes: PyTree, results: PyTree, chunk: int) -> PyTree:
        """Results that another release stored, with their flags set afresh, a `chunk` of lanes at a time."""
        return results


def spread_over(count: int) -> np.ndarray:
    return np.unique(np.linspace(0, count - 1, WITNESSES).round().astype(int))


def outliers(evidence: PyTree) -> np.ndarray:
    """The lanes in which some array is farthest from its median."""
    found = [np.zeros(0, int)]
    for array in jax.tree.leaves(evidence):
        table = array.reshape(len(array), -1).real.astype(float)
        table = np.where(np.isfinite(table), table, 0)
        distance = np.abs(table - np.median(table, axis=0)).max(axis=1, initial=0)
        found.append(np.argsort(distance)[-OUTLIERS:])
    return np.concatenate(found)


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
