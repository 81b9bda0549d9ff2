"""Facts about the machine, and how work is cut to fit it."""

import math
import os
from typing import Any, NamedTuple

import jax

TILE_NUMBERS = 2**16  # what a tile touches in one step stays in a core's own cache
MAX_TILE = 256  # beyond it XLA hands short sums to a library that is slower at them
MAX_BUNDLE = 16  # tiles
BUNDLE_NUMBERS = 2**22
VECTOR_LANES = 16

# From jax 0.11 on a small loop becomes one native function, which beats vectorising lanes that wait.
COMPILES_SMALL_LOOPS = jax.__version_info__ >= (0, 11)

# Level 3 unrolls a row's short loop before it can be vectorised.
CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512, "xla_backend_optimization_level": 2}
# With a tile on every core, XLA's own splitting of an operation only adds hand-overs.
BUSY_CPU_OPTIONS = CPU_OPTIONS | {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


class Plan(NamedTuple):
    tile: int  # lanes that are computed together
    bundle: int  # lanes in one compiled call, which takes its tiles in turn
    threads: int
    block: int  # steps whose inputs are worth preparing at once

    @property
    def compiler_options(self) -> dict[str, Any]:
        if not on_cpu():
            return {}
        return BUSY_CPU_OPTIONS if self.threads > 1 else CPU_OPTIONS


def single_options() -> dict[str, Any]:
    """Compiler options for one solve. In jax 0.10 the older code generator compiles a third faster."""
    older = {} if COMPILES_SMALL_LOOPS else {"xla_cpu_use_fusion_emitters": False}
    return CPU_OPTIONS | older if on_cpu() else {}


def on_cpu() -> bool:
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return (getattr(device, "platform", device) or jax.default_backend()) == "cpu"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def plan(lanes: int, footprint: int) -> Plan:
    """Cut `lanes` into equal tiles, where one step of one lane touches `footprint` numbers."""
    if not on_cpu():
        return Plan(lanes, lanes, threads=1, block=16)
    threads = min(cores(), lanes)
    largest = min(max(TILE_NUMBERS // footprint, 1), MAX_TILE)
    calls = threads * math.ceil(lanes / (largest * MAX_BUNDLE * threads))
    tiles = math.ceil(lanes / (calls * largest))
    tile = math.ceil(lanes / (calls * tiles))
    if tile > 4 * VECTOR_LANES:
        tile += -tile % VECTOR_LANES
    block = 2 ** (TILE_NUMBERS // (4 * tile * footprint)).bit_length()
    return Plan(tile, tile * tiles, threads, block=16 if tile >= 64 else min(max(block, 16), 1024))


def plan_uneven(lanes: int, footprint: int, work: float) -> tuple[Plan, int]:
    """For lanes that finish at different times: a plan of whole bundles, and a tile for `drain` to fill.

    `work` is roughly the operations in one step of one lane.
    """
    if not on_cpu():
        return plan(lanes, footprint), lanes
    threads = min(cores(), lanes)
    calls = threads * math.ceil(lanes / (threads * min(max(BUNDLE_NUMBERS // footprint, 1), 4096)))
    bundle = math.ceil(lanes / calls)
    tile = min(16 * TILE_NUMBERS // footprint, 128, bundle)
    alone = tile < 8 or (COMPILES_SMALL_LOOPS and work < TILE_NUMBERS)
    return Plan(bundle, bundle, threads, block=1), 1 if alone else tile


def require_memory(nbytes: float, what: str, advice: str) -> None:
    """Refuse results that would fill more than half of the machine's memory."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**36
    if nbytes > total / 2:
        sizes = f"{nbytes / 1e9:,.1f} GB, over half of this machine's {total / 1e9:.1f} GB of memory"
        raise ValueError(f"{what} would take {sizes}: {advice}")
