"""Finite MDPs whose discount Γ(s,a) depends on state and action and may exceed 1, in JAX.

Importing this package turns on JAX's float64, unless `JAX_ENABLE_X64` is set.
Names are imported on first use, so that a program waits only for the parts that it needs.
"""

import lazy_loader

from jaxgamma.precision import default_to_float64

default_to_float64()

__version__ = "0.5.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("plot")  # So that `import *` works without Matplotlib.
