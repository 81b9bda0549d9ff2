"""The uncertainty of a fit: covariances, standard errors, intervals and the bootstrap."""

from jaxopt2.inference.asymptotic import averaged_interval, covariance, standard_errors
from jaxopt2.inference.resampling import Bootstrap, bootstrap

__all__ = ["Bootstrap", "averaged_interval", "bootstrap", "covariance", "standard_errors"]
