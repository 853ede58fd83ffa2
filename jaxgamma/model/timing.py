"""What a model in continuous time knows about the duration of its steps."""

from typing import NamedTuple

import jax
from jaxtyping import Array, Float

from jaxgamma.runtime.backend import xp


class Timing(NamedTuple):
    """With a total rate q, a reward rate r and a discount rate α, R is r/(α + q)."""

    duration: Float[Array, "... S A"]
    """The mean time that a step takes, 1/q. It is 0 where the action is unavailable."""
    discounted_duration: Float[Array, "... S A"]
    """1/(α + q)."""
    undiscounted_reward: Float[Array, "... S A"]
    """r/q."""
    leak: Float[Array, "... S A"]
    """1 − Γ as α/(α + q), which keeps the digits that Γ rounds away when q is far above α."""
    is_mixture: Float[Array, "... S A"]
    """1 where the step's rate is drawn from several, so that its time is not exponential."""

    def paying(self, reward: Float[Array, "... S A"]) -> "Timing":
        """For another R, which like the old one is earned at a steady rate during the step."""
        known = self.discounted_duration > 0
        growth = xp.where(known, self.duration / xp.where(known, self.discounted_duration, 1), 1)
        return self._replace(undiscounted_reward=xp.where(xp.isnan(reward), 0, reward) * growth)

    def mixed(self, weights: Float[Array, "S A"]) -> "Timing":
        """For the chain that those action probabilities make."""
        mean = jax.tree.map(lambda x: (weights * x).sum(1, keepdims=True), self)
        rounding = (weights.shape[1] + 8) * xp.finfo(weights.dtype).eps * mean.duration
        differs = (xp.abs(self.duration - mean.duration) > rounding) | (self.is_mixture > 0)
        is_mixture = (differs & (weights > 0)).any(1, keepdims=True)
        return mean._replace(is_mixture=is_mixture.astype(weights.dtype))
