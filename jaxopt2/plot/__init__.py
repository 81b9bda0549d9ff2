"""Pictures. Each function takes an optional matplotlib `Axes` and returns the one it drew on."""

from jaxopt2.plot.errors import expected_error

__all__ = ["expected_error"]
