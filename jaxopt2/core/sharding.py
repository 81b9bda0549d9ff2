"""Arrays on meshes with explicit axes, whose placement JAX would have us spell out in every loop."""

from typing import Any

import jax

from jaxopt2.core.tree import PyTree


def explicit_mesh(tree: PyTree) -> Any:
    """The abstract mesh of the first such array in the tree, or None."""
    meshes = (jax.typeof(a).sharding.mesh for a in jax.tree.leaves(tree) if isinstance(a, jax.Array))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def automatic(array: Any) -> Any:
    """The same shards, left to the compiler. That is not open to a tracer, nor inside an explicit `set_mesh`."""
    if (
        isinstance(array, jax.core.Tracer)
        or not explicit_mesh(array)
        or jax.sharding.get_abstract_mesh().explicit_axes
    ):
        return array
    mesh = jax.sharding.Mesh(array.sharding.mesh.devices, array.sharding.mesh.axis_names)
    with jax.ensure_compile_time_eval():
        return jax.device_put(array, jax.NamedSharding(mesh, array.sharding.spec))


def replicated(tree: PyTree, mesh: Any) -> PyTree:
    """Arrays with no placement of their own, put whole on each device. Their gradients then have one too."""
    place = lambda a: a if explicit_mesh(a) else jax.reshard(a, jax.NamedSharding(mesh, jax.P()))
    return jax.tree.map(place, tree)
