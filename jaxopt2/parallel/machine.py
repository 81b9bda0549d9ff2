"""Facts about the machine, and how work is cut to fit it."""

import math
from typing import Any, NamedTuple

import jax

from jaxopt2.core import backend
from jaxopt2.core.tracing import is_tracing
from jaxopt2.parallel.devices import Devices
from jaxopt2.parallel.resources import cores, host_memory

TILE_NUMBERS = 2**16  # what a tile touches in one step stays in a core's own cache
MAX_TILE = 256  # beyond it XLA hands short sums to a library that is slower at them
MAX_BUNDLE = 16  # tiles
BUNDLE_BYTES = 2**25  # on a CPU, where a larger bundle gains nothing
VECTOR_LANES = 16
FUSED_BLOCK, FUSED_STEPS = 64, 8  # on an accelerator, which pays for each launch and each test of a loop

# From jax 0.11 on a small loop becomes one native function, which beats vectorising lanes that wait.
COMPILES_SMALL_LOOPS = jax.__version_info__ >= (0, 11)

# Level 3 unrolls a row's short loop before it can be vectorised.
CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512, "xla_backend_optimization_level": 2}
# With a tile on every core, XLA's own splitting of an operation only adds hand-overs.
BUSY_CPU_OPTIONS = CPU_OPTIONS | {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
# In jax 0.10 the older code generator compiles a solver a third faster. It slows batches.
SOLVER_OPTIONS = {} if COMPILES_SMALL_LOOPS else {"xla_cpu_use_fusion_emitters": False}


class Plan(NamedTuple):
    devices: Devices
    threads: int  # each has a wave of its own under way
    tile: int  # lanes that are computed together
    bundle: int  # lanes on one device in one compiled call, which takes its tiles in turn
    block: int  # steps that are prepared, or taken, at once
    fused: int = 0  # if positive, a block is a loop of known length, with this many steps in its body

    @property
    def wave(self) -> int:
        """The lanes of one compiled call."""
        return self.bundle * len(self.devices)

    @property
    def compiler_options(self) -> dict[str, Any]:
        if not self.devices.are_cpus:
            return {}
        return BUSY_CPU_OPTIONS if self.threads * len(self.devices) > 1 else CPU_OPTIONS


def single_options() -> dict[str, Any]:
    """Compiler options for one solve."""
    return CPU_OPTIONS | SOLVER_OPTIONS if backend.is_cpu(backend.default_devices()[0]) else {}


def _threads(devices: Devices, share: int) -> int:
    """Processes must issue their calls in one order, so there a device is the unit of parallelism."""
    return 1 if devices.span_processes else min(math.ceil(cores() / len(devices)), share)


def _even_bundle(share: int, most: int, threads: int = 1) -> int:
    """The size of equal bundles of at most `most` lanes, of which every thread gets the same number."""
    return math.ceil(share / (threads * math.ceil(share / (threads * max(most, 1)))))


def _fitting(devices: Devices, share: int, lane_bytes: int) -> int:
    """On an accelerator: as many lanes as fit in half of its free memory."""
    free = devices.free_memory()
    return _even_bundle(share, (host_memory() // len(devices) if free is None else free) // 2 // lane_bytes)


def plan(devices: Devices, lanes: int, footprint: int, state_bytes: int, drawn_bytes: int) -> Plan:
    """Cut `lanes` into equal tiles.

    One step of a lane touches `footprint` numbers and is given `drawn_bytes`. A lane keeps `state_bytes`.
    """
    share = math.ceil(lanes / len(devices))
    if not devices.are_cpus:
        bundle = _fitting(devices, share, 3 * state_bytes + 32 * footprint + FUSED_BLOCK * drawn_bytes)
        return Plan(devices, 1, bundle, bundle, FUSED_BLOCK, FUSED_STEPS if footprint <= 4096 else 1)
    threads, held = _threads(devices, share), max(BUNDLE_BYTES // state_bytes, 1)
    largest = min(max(TILE_NUMBERS // footprint, 1), MAX_TILE, held)
    if is_tracing():  # there are no threads of ours, so tiles are large enough for XLA to split between cores
        threads, largest = 1, min(16 * largest, 4 * MAX_TILE, held)
    bundle = _even_bundle(share, min(largest * MAX_BUNDLE, held), threads)
    tiles = math.ceil(bundle / largest)
    tile = math.ceil(bundle / tiles)
    if tile > 4 * VECTOR_LANES:
        tile += -tile % VECTOR_LANES
    block = 2 ** (TILE_NUMBERS // (4 * tile * footprint)).bit_length()
    return Plan(devices, threads, tile, tile * tiles, block=16 if tile >= 64 else min(max(block, 16), 1024))


def plan_uneven(devices: Devices, lanes: int, footprint: int, work: float) -> tuple[Plan, int]:
    """For lanes that finish at different times: a plan of whole bundles, and a tile for `drain` to fill.

    A lane holds `footprint` numbers, and one of its steps takes roughly `work` operations.
    """
    share = math.ceil(lanes / len(devices))
    if not devices.are_cpus:
        bundle = _fitting(devices, share, 32 * footprint)
        return Plan(devices, 1, bundle, bundle, FUSED_STEPS), bundle
    threads = _threads(devices, share)
    bundle = _even_bundle(share, min(BUNDLE_BYTES // (8 * footprint), 4096), threads)
    tile = min(16 * TILE_NUMBERS // footprint, 128, bundle)
    alone = tile < 8 or (COMPILES_SMALL_LOOPS and work < TILE_NUMBERS)
    return Plan(devices, threads, bundle, bundle, block=1), 1 if alone else tile


def require_memory(nbytes: float, what: str, advice: str) -> None:
    """Refuse results that would fill more than half of the machine's memory."""
    if nbytes > (total := host_memory()) / 2:
        sizes = f"{nbytes / 1e9:,.1f} GB, over half of this machine's {total / 1e9:.1f} GB of memory"
        raise ValueError(f"{what} would take {sizes}: {advice}")
