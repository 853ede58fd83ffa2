"""Ways to make one call, each of which takes another route. They return NumPy arrays."""

import contextlib
from unittest import mock

import jax

import jaxgamma as jg
from jaxgamma.runtime.plan import Place, force_route


@contextlib.contextmanager
def _as_on_a_gpu():
    """With small tiles, since large batched LAPACK calls can deadlock two CPU devices."""
    with (
        force_route(platform="gpu"),
        mock.patch("jaxgamma.runtime.plan._GPU_TILE_ENTRIES", 2**11),
    ):
        yield


def _way(route=None, transform=lambda f: f, on_gpu=False):
    def call(solver, *args):
        with force_route(route), _as_on_a_gpu() if on_gpu else contextlib.nullcontext():
            return jax.device_get(transform(solver)(*args))

    return call


ROUTES = {
    "plain": _way(),
    "numpy": _way(Place.NUMPY),
    "jit": _way(transform=jax.jit),
    "jit, one by one": _way(
        transform=lambda f: jax.jit(lambda *x: jax.lax.map(lambda y: f(*y), x))
    ),
    "callback": _way(Place.CALLBACK, jax.jit),
    "parallel": _way(transform=jg.parallel),
    "gpu, plain": _way(on_gpu=True),
    "gpu, jit": _way(transform=jax.jit, on_gpu=True),
}
