"""The only layer that knows the hardware: it runs one pure kernel over tiles, threads or inline."""

from jaxopt2.parallel.kernel import Kernel
from jaxopt2.parallel.machine import Plan, plan, require_memory
from jaxopt2.parallel.runner import run

__all__ = ["Kernel", "Plan", "plan", "require_memory", "run"]
