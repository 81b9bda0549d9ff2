"""The layer that knows the hardware: it runs one pure kernel over tiles, threads and devices, or inline."""

from jaxopt2.parallel.devices import Devices, on_its_own_mesh
from jaxopt2.parallel.identity import Identity
from jaxopt2.parallel.kernel import Kernel
from jaxopt2.parallel.machine import Plan, plan, plan_uneven, require_memory, single_options
from jaxopt2.parallel.programs import compiled
from jaxopt2.parallel.progress import FIRST_CALL_WORK, Pacer, Progress
from jaxopt2.parallel.refill import drain
from jaxopt2.parallel.runner import run
from jaxopt2.parallel.store import Checkpoint

__all__ = [
    "FIRST_CALL_WORK",
    "Checkpoint",
    "Devices",
    "Identity",
    "Kernel",
    "Pacer",
    "Plan",
    "Progress",
    "compiled",
    "drain",
    "on_its_own_mesh",
    "plan",
    "plan_uneven",
    "require_memory",
    "run",
    "single_options",
]
