"""Looks for a way down from a point where the loss is flat, in case that point is a saddle.

Lanczos iteration on the Hessian finds the direction of least curvature. The loss is then tried
along that line, so only a real decrease counts. The caller evaluates the loss and its gradient at
the offsets that `Probe` asks for, so that the loss is compiled only once.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxgamma.runtime.control import either, norm

Vector = Float[Array, " N"]

_MOST_PRODUCTS = 24
_LENGTHS = np.array([1, -1, 0.25, -0.25, 0.05, -0.05])  # In natural units.
_SQUARINGS = 24
_dot = functools.partial(jnp.matmul, precision="highest")


class Probe(NamedTuple):
    direction: Vector
    basis: Float[Array, "K N"]
    """The orthonormal directions that have been used. The other rows are zero."""
    products: Float[Array, "K N"]
    """The Hessian times each of them."""
    count: Int[Array, ""]  # type: ignore[assignment]
    tried: Int[Array, ""]
    """How many lengths have been tried along `direction`, or −1 while that is still sought."""
    lowest: Float[Array, ""]
    """The lowest loss so far."""
    escape: Vector
    """The offset that had the lowest loss."""

    @classmethod
    def begin(cls, noise: Vector) -> "Probe":
        rows = jnp.zeros_like(noise) * np.zeros((min(len(noise), _MOST_PRODUCTS), 1), noise.dtype)
        first, unknown = noise / jnp.linalg.norm(noise), jnp.full_like(noise[0], jnp.inf)
        return cls(first, rows, rows, jnp.int32(0), jnp.int32(-1), unknown, rows[0])

    def is_done(self) -> Bool[Array, ""]:
        return self.tried == len(_LENGTHS)

    def offset(self, nudge: float) -> Vector:
        """Where the loss is wanted next."""
        lengths = jnp.asarray(_LENGTHS, self.lowest.dtype)
        length = jnp.where(self.tried < 0, nudge, lengths[self.tried])
        return length * self.direction / norm(self.direction)

    def after(self, nudge: float, loss: Array, change: Vector) -> "Probe":
        """The search, given the loss at `offset` and the change in the gradient."""
        lower = loss < self.lowest
        along_the_line = self._replace(
            tried=self.tried + 1,
            lowest=jnp.where(lower, loss, self.lowest),
            escape=jnp.where(lower, self.offset(nudge), self.escape),
        )
        product = change * norm(self.direction) / nudge
        return either(self.tried < 0, self._lanczos_step(product), along_the_line)

    def _lanczos_step(self, product: Vector) -> "Probe":
        basis = self.basis.at[self.count].set(self.direction)
        products, rest = self.products.at[self.count].set(product), product
        for _ in range(2):  # Once leaves rounding errors along the basis.
            rest -= _dot(_dot(basis, rest), basis)
        length = jnp.linalg.norm(rest)
        ends = (self.count + 1 == len(basis)) | ~(length > 1e-6 * norm(products))
        direction = lax.cond(ends, lambda: _least_curved(basis, products), lambda: rest / length)
        tried = jnp.where(ends, 0, self.tried)
        return self._replace(
            direction=direction, basis=basis, products=products, count=self.count + 1, tried=tried
        )


def _least_curved(basis: Float[Array, "K N"], products: Float[Array, "K N"]) -> Vector:
    """The lowest eigenvector within the basis, by squaring. LAPACK could deadlock under `vmap`."""
    hessian = _dot(basis, products.T)
    shift = 2 * jnp.abs(hessian).sum() + jnp.finfo(basis.dtype).tiny ** 0.25
    flipped = shift * _dot(basis, basis.T) - (hessian + hessian.T) / 2
    power = lax.fori_loop(0, _SQUARINGS, lambda _, x: _dot(x / norm(x), x / norm(x)), flipped)
    return _dot(power[jnp.diagonal(power).argmax()], basis)
