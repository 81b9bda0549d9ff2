"""Pictures. Each function takes an optional matplotlib `Axes` and returns the one it drew on."""

from jaxopt2.plot.errors import expected_error
from jaxopt2.plot.solves import convergence, paths, wolfe
from jaxopt2.plot.sweeps import sweep
from jaxopt2.plot.theory import against_theory, bounds

__all__ = ["against_theory", "bounds", "convergence", "expected_error", "paths", "sweep", "wolfe"]
