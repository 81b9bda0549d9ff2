"""The one fact about the hardware that arithmetic needs: accelerators round float32 products."""

from typing import Any

import jax


def default_devices() -> list[Any]:
    """Every device of every process, or the one that `jax.default_device` names."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.devices(chosen) if chosen is None or isinstance(chosen, str) else [chosen]


def is_cpu(device: Any) -> bool:
    return device.platform == "cpu"


def precision() -> str | None:
    """Of matrix products: the user's setting, or else the dtype's own. Asking a CPU for that only slows it."""
    chosen = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return chosen or (None if is_cpu(default_devices()[0]) else "highest")
