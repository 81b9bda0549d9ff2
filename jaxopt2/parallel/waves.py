"""A kernel's methods on one wave: a bundle of tiles on each device."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxopt2.core.cache import Jitted
from jaxopt2.core.node import Node, static
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.parallel.devices import Devices
from jaxopt2.parallel.kernel import Kernel


class Waves(Node):
    kernel: Kernel
    devices: Devices = static()
    tile: int = static()

    def init(self, lanes: PyTree) -> PyTree:
        return self._spread(lambda kernel, lanes: kernel.init(lanes), self.kernel, lanes)

    def advance(self, lanes: PyTree, state: PyTree, budget: Array) -> tuple[PyTree, Array]:
        """The new state, and the work left in each tile."""

        def advance(shared: tuple[Kernel, Array], lanes: PyTree, state: PyTree) -> tuple[PyTree, Array]:
            state, left = shared[0].advance(lanes, state, shared[1])
            return state, left[None]

        return self._spread(advance, (self.kernel, budget), lanes, state)

    def conclude(self, lanes: PyTree, state: PyTree) -> PyTree:
        return self._spread(lambda kernel, *parts: kernel.conclude(*parts), self.kernel, lanes, state)

    @Jitted
    def complete(self, lanes: PyTree) -> PyTree:
        """The results of any number of lanes, in one traceable piece."""
        count = len(jax.tree.leaves(lanes)[0])
        index = jnp.minimum(jnp.arange(count + -count % (self.tile * len(self.devices))), count - 1)
        lanes = jax.tree.map(lambda a: a[index], lanes)
        results = self._spread(lambda kernel, lanes: kernel.complete(lanes), self.kernel, lanes)
        return jax.tree.map(lambda a: a[:count], results)

    def _spread(self, function: Callable[..., PyTree], shared: PyTree, *lanes: PyTree) -> PyTree:
        """`function(shared, *lanes)` on each tile, with the results joined along their leading axes."""

        def by_tile(shared: PyTree, *lanes: PyTree) -> PyTree:
            tiles = len(jax.tree.leaves(lanes)[0]) // self.tile
            if tiles == 1:
                return function(shared, *lanes)
            split = jax.tree.map(lambda a: a.reshape(tiles, self.tile, *a.shape[1:]), lanes)
            results = jax.lax.map(lambda part: function(shared, *part), split)
            return jax.tree.map(lambda a: a.reshape(tiles * a.shape[1], *a.shape[2:]), results)

        return self.devices.side_by_side(by_tile)(shared, *lanes)
