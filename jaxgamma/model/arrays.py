"""A user's numbers as arrays."""

import operator
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.runtime.placement import snapshot, viewed


def is_scipy_sparse(x: Any) -> bool:
    """Without importing SciPy, which whoever has such a matrix has done."""
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(x)


def as_array(name: str, x: Any) -> Any:
    """`x` as an array of real numbers that the user cannot change afterwards."""
    array = view_as_array(name, x)
    return array if isinstance(x, jax.Array) else snapshot(array)


def view_as_array(name: str, x: Any) -> Any:
    """`x` as an array of real numbers: NumPy's where that is free, and otherwise JAX's.

    The result may share the user's memory, so it must not reach a compiled call.
    """
    if is_scipy_sparse(x):
        raise InputError(f"{name} is a sparse matrix, but it must be dense. Use its toarray().")
    if not isinstance(x, jax.Array):
        try:
            x = np.asarray(x)
        except jax.errors.TracerArrayConversionError:
            x = jnp.asarray(snapshot(x))
        except ValueError as error:
            raise InputError(f"{name} is not a rectangular array of numbers.") from error
    if not any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool)):
        raise InputError(f"{name} must hold real numbers, not {_kind_of(x)}.")
    return viewed(x)


def _kind_of(x: Any) -> str:
    """What was given in place of numbers, with the usual way out."""
    if x.dtype.kind in "UT":
        return "text. Here, give states and actions by their positions"
    if x.dtype != object or x.ndim:
        return str(x.dtype)
    kind = type(x.item()).__name__
    advice = {"dict": ". Pass pandas.Series(...)", "MDP": ". Pass one of its arrays"}
    return f"an object of type {kind}{advice.get(kind, '')}"


def working_dtype(*inputs: Any) -> np.dtype:
    """The widest float among the arrays. Python numbers and lists follow the arrays."""
    arrays = [x for x in inputs if hasattr(x, "dtype") and not getattr(x, "weak_type", False)]
    typed = [x.dtype for x in arrays if jnp.issubdtype(x.dtype, jnp.floating)]
    wide = not typed or any(dtype.itemsize > 4 for dtype in typed)
    return jax.dtypes.canonicalize_dtype(np.float64 if wide else np.float32)


def require_count(name: str, value: Any, least: int = 1) -> int:
    """`value`, if it is a whole number that is large enough."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return operator.index(value)
