"""The random draws of stochastic runs. Each is a pure function of (key, run, step, slot in the batch)."""

from jaxopt2.sampling.replay import indices, keys, optimizer_key, start_key
from jaxopt2.sampling.schemes import importance

__all__ = ["importance", "indices", "keys", "optimizer_key", "start_key"]
