"""Turns on JAX's float64 when jaxgamma is imported.

The setting has to hold for the whole process, because reverse-mode derivatives fail in a function
that turns it on only for itself.
"""

import os

import jax


def default_to_float64() -> None:
    """Turn on float64, unless the user has made a choice with `JAX_ENABLE_X64`."""
    if "JAX_ENABLE_X64" not in os.environ:
        jax.config.update("jax_enable_x64", True)
