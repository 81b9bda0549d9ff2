"""Our methods behind other libraries' interfaces."""

from jaxopt2.interop.scipy_minimize import scipy_method

__all__ = ["scipy_method"]
