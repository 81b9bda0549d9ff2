"""The devices that share a job's lanes, and the traffic between them and the hosts."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxopt2.core import backend
from jaxopt2.core.tracing import is_tracing
from jaxopt2.core.tree import PyTree
from jaxopt2.parallel.host import hash_of, to_host

Driver = TypeVar("Driver", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Devices:
    members: tuple[Any, ...]
    shape: tuple[int, ...]
    axes: tuple[str, ...] = ("lanes",)

    @classmethod
    def of(cls, mesh: Any) -> "Devices":
        """Those of `mesh`, or all. A caller that is tracing has placed the work itself, so it counts as one."""
        if isinstance(mesh, Mesh) and not mesh.empty:
            return cls(tuple(mesh.devices.flat), mesh.devices.shape, mesh.axis_names)
        if mesh is not None:
            raise TypeError(f"mesh must be a jax.sharding.Mesh with at least one device, got {mesh!r}")
        members = backend.default_devices()[: 1 if is_tracing() else None]
        return cls(tuple(members), (len(members),))

    def __len__(self) -> int:
        return len(self.members)

    @property
    def are_cpus(self) -> bool:
        return backend.is_cpu(self.members[0])

    @property
    def span_processes(self) -> bool:
        return len({device.process_index for device in self.members}) > 1

    def one_per_process(self) -> "Devices":
        members = tuple({device.process_index: device for device in self.members}.values())
        return self if len(members) == len(self) else Devices(members, (len(members),))

    @functools.cached_property
    def mesh(self) -> Mesh:
        grid = np.reshape(self.members, self.shape)
        return Mesh(grid, self.axes, axis_types=(AxisType.Auto,) * len(self.axes))

    def sharding(self, split: bool) -> Any:
        """Each device has a slice of the leading axis if `split`, or else everything."""
        if len(self) == 1:
            return jax.sharding.make_single_device_sharding(self.members[0])
        return NamedSharding(self.mesh, PartitionSpec(self.axes) if split else PartitionSpec())

    def side_by_side(self, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """`function(shared, *lanes)` on each device's slice of the lanes, with no traffic between them."""
        if len(self) == 1:
            return function
        split = PartitionSpec(self.axes)
        layout = dict(mesh=self.mesh, in_specs=(PartitionSpec(), split), out_specs=split, check_vma=False)
        spread = jax.shard_map(lambda shared, lanes: function(shared, *lanes), **layout)  # type: ignore[call-overload]
        return lambda shared, *lanes: spread(shared, lanes)

    def replicate(self, tree: PyTree) -> PyTree:
        if not self.span_processes:
            return jax.device_put(tree, self.sharding(split=False))
        return jax.jit(_same, out_shardings=self.sharding(split=False))(tree)  # `device_put` trips over NaN

    def require_same(self, arguments: dict[str, PyTree]) -> None:
        """Processes that were given different arguments would each work out a part of a different job."""
        sums = [int(hash_of(jax.tree.leaves(value))[:7], 16) for value in arguments.values()]
        ends = zip(arguments, self.least(*sums), self.least(*(-n for n in sums)))
        if different := [name for name, low, minus_high in ends if low != -minus_high]:
            raise ValueError(
                f"{', '.join(different)} must be the same in every process: "
                "to work alone, give a mesh of jax.local_devices()"
            )

    def scatter(self, tree: PyTree) -> PyTree:
        """Split arrays that every host holds."""
        sharding = self.sharding(split=True)
        if not self.span_processes:
            return jax.device_put(tree, sharding)
        return jax.tree.map(lambda a: jax.make_array_from_callback(a.shape, sharding, a.__getitem__), tree)

    def least(self, *numbers: int) -> list[int]:
        """The smallest of each number that any process proposes. All must call this together."""
        if not self.span_processes:
            return list(numbers)
        proposals = np.tile(np.array(numbers, np.int32), (len(self), 1))
        return to_host(self.scatter(proposals)).min(axis=0).tolist()

    def free_memory(self) -> int | None:
        """The bytes that the fullest device can still allocate, where devices say."""
        local = [d.memory_stats() or {} for d in self.members if d.process_index == jax.process_index()]
        free = [
            (s["bytes_limit"] - s.get("bytes_in_use", 0)) >> 20 if "bytes_limit" in s else -1 for s in local
        ]
        (megabytes,) = self.least(min(free))
        coarse = max(megabytes.bit_length() - 3, 0)  # so that a few more arrays do not change the plan
        return None if megabytes < 0 else megabytes >> coarse << coarse << 20


def on_its_own_mesh(driver: Driver) -> Driver:
    """An eager call inside `jax.set_mesh` takes that mesh as its `mesh`, and lays out its lanes by itself."""

    @functools.wraps(driver)
    def call(*args: Any, **options: Any) -> Any:
        if is_tracing() or (ambient := jax.sharding.get_mesh()).empty:
            return driver(*args, **options)
        with jax.set_mesh(None):
            return driver(*args, **options | {"mesh": options.get("mesh") or ambient})

    return call  # type: ignore[return-value]


def _same(tree: PyTree) -> PyTree:
    return tree
