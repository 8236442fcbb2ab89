"""JAX arrays."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from pipeline_checks.loaders.adapter import Tensor


def tensor(leaf: Any) -> Tensor | None:
    if not isinstance(leaf, jax.Array):
        return None
    devices = sorted(leaf.devices(), key=lambda device: device.id)
    names = ",".join(f"{device.platform}:{device.id}" for device in devices)
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    return Tensor(leaf.shape, names, lambda: np.asarray(leaf))
