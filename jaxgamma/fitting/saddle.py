"""Looks for a way down from a point where the loss is flat, in case that point is a saddle.

Lanczos iteration on the Hessian finds the direction of least curvature. The loss is then tried
along that line, so only a real decrease counts. The caller evaluates the loss and its gradient at
the offsets that `Probe` asks for, so that the loss is compiled only once.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxgamma.runtime.backend import dot, xp
from jaxgamma.runtime.control import either, norm, times, when

Vector = Float[Array, " N"]

_MOST_PRODUCTS = 24
_LENGTHS = np.array([1, -1, 0.25, -0.25, 0.05, -0.05])  # In natural units.
_SQUARINGS = 24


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
        rows = xp.zeros_like(noise) * np.zeros((min(len(noise), _MOST_PRODUCTS), 1), noise.dtype)
        first, unknown = noise / xp.linalg.norm(noise), xp.full_like(noise[0], xp.inf)
        return cls(first, rows, rows, xp.int32(0), xp.int32(-1), unknown, rows[0])

    def is_done(self) -> Bool[Array, ""]:
        return self.tried == len(_LENGTHS)

    def offset(self, nudge: float) -> Vector:
        """Where the loss is wanted next."""
        lengths = xp.asarray(_LENGTHS, self.lowest.dtype)
        length = xp.where(self.tried < 0, nudge, lengths[self.tried % len(lengths)])
        return length * self.direction / norm(self.direction)

    def after(self, nudge: float, loss: Array, change: Vector) -> "Probe":
        """The search, given the loss at `offset` and the change in the gradient."""
        lower = loss < self.lowest
        along_the_line = self._replace(
            tried=self.tried + 1,
            lowest=xp.where(lower, loss, self.lowest),
            escape=xp.where(lower, self.offset(nudge), self.escape),
        )
        product = change * norm(self.direction) / nudge
        return either(self.tried < 0, self._lanczos_step(product), along_the_line)

    def _lanczos_step(self, product: Vector) -> "Probe":
        is_next = (xp.arange(len(self.basis)) == self.count)[:, None]
        basis = xp.where(is_next, self.direction[None], self.basis)
        products, rest = xp.where(is_next, product[None], self.products), product
        for _ in range(2):  # Once leaves rounding errors along the basis.
            rest = rest - dot(dot(basis, rest), basis)
        length = xp.linalg.norm(rest)
        ends = (self.count + 1 == len(basis)) | ~(length > 1e-6 * norm(products))
        direction = when(ends, lambda: _least_curved(basis, products), rest / length)
        tried = xp.where(ends, 0, self.tried)
        return self._replace(
            direction=direction, basis=basis, products=products, count=self.count + 1, tried=tried
        )


def _least_curved(basis: Float[Array, "K N"], products: Float[Array, "K N"]) -> Vector:
    """The lowest eigenvector within the basis, by squaring. LAPACK could deadlock under `vmap`."""
    hessian = dot(basis, products.T)
    shift = 2 * xp.abs(hessian).sum() + xp.finfo(basis.dtype).tiny ** 0.25
    flipped = shift * dot(basis, basis.T) - (hessian + hessian.T) / 2
    power = times(_SQUARINGS, lambda _, x: dot(x / norm(x), x / norm(x)), flipped)
    return dot(power[xp.diagonal(power).argmax()], basis)
