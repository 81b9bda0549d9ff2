"""The only layer that knows the hardware: it runs one pure kernel over tiles, threads or inline."""

from jaxopt2.parallel.kernel import Kernel
from jaxopt2.parallel.machine import Plan, plan, plan_uneven, require_memory, single_options
from jaxopt2.parallel.programs import compiled
from jaxopt2.parallel.progress import Pacer, Progress
from jaxopt2.parallel.refill import drain
from jaxopt2.parallel.runner import run

__all__ = [
    "Kernel",
    "Pacer",
    "Plan",
    "Progress",
    "compiled",
    "drain",
    "plan",
    "plan_uneven",
    "require_memory",
    "run",
    "single_options",
]
