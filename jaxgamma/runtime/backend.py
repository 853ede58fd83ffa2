"""`xp`, the array namespace: NumPy on the host, and `jax.numpy` everywhere else.

Compiling a solver takes seconds, and solving one model takes NumPy a millisecond. So code that is
written on `xp` runs in NumPy inside `with host():`, and is otherwise traced by JAX.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

T = TypeVar("T")

_ON_HOST = contextvars.ContextVar("on_host", default=False)


class _Namespace:
    def __getattribute__(self, name: str) -> Any:
        return getattr(np if _ON_HOST.get() else jnp, name)


if TYPE_CHECKING:
    xp = jnp
else:
    xp = _Namespace()


def on_host() -> bool:
    return _ON_HOST.get()


@contextlib.contextmanager
def host(active: bool = True) -> Iterator[None]:
    """Inside, `xp` is NumPy, which like JAX makes inf and NaN without a warning."""
    token = _ON_HOST.set(active)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        _ON_HOST.reset(token)


def traced_once(f: Callable[..., T], **options: Any) -> Callable[..., T]:
    """`f`, under `jit` unless on the host. Many calls at one shape then cost one trace."""
    compiled = jax.jit(f, **options)
    return lambda *args: f(*args) if on_host() else compiled(*args)


def stop_gradient(tree: T) -> T:
    return tree if on_host() else lax.stop_gradient(tree)


def certainly(test: Callable[[], Any]) -> bool:
    """Whether `test()` is known to be true, so that work can be skipped. Only the host knows."""
    return on_host() and bool(test())


def dot(a: Array, b: Array) -> Array:
    """`a @ b` in full precision, which a GPU gives to float32 only if it is asked to."""
    if on_host() or jnp.result_type(a, b) == np.float64:
        return a @ b
    return jnp.matmul(a, b, precision="highest")


def in_jax(f: Callable[..., Any], *args: Any) -> Any:
    """Call a JAX function from code that is written on `xp`. The host gets NumPy arrays back."""
    if not on_host():
        return f(*args)
    with host(False):
        return jax.device_get(f(*args))
