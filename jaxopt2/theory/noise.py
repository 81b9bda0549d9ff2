"""How a sampling scheme scales the noise of a gradient."""

from typing import Any

import numpy as np

from jaxopt2.core import checks
from jaxopt2.sampling.schemes import Importance, Independent, Subset, as_scheme


def noise_factors(sampling: Any, n: int, batch_size: int) -> tuple[float, np.ndarray]:
    """δ, by which a batch scales the variance of one draw, and 1/(n p_i) for each row."""
    batch_size = checks.count("batch_size", batch_size)
    scheme = as_scheme(sampling, n, batch_size)
    if not isinstance(scheme, Independent | Subset | Importance):
        raise ValueError(f"the theory needs independent steps, so sampling cannot be {sampling!r}")
    delta = (n - batch_size) / (batch_size * max(n - 1, 1)) if isinstance(scheme, Subset) else 1 / batch_size
    return delta, np.asarray(scheme.factor, float) if isinstance(scheme, Importance) else np.ones(n)
