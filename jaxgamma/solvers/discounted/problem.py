"""A model as the kernels see it."""

from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int

from jaxgamma.linalg.lanes import every, largest
from jaxgamma.linalg.matrix import Matrix, RowChoices, size_floor
from jaxgamma.model.dynamics import discounted, is_contracting, is_sound_pair
from jaxgamma.model.mdp import MDP
from jaxgamma.runtime.backend import on_host, xp

STOP = -1
"""In a policy, an action that leads nowhere."""

MARGIN = 4
"""An action replaces another only if it gains this many eps of the sizes of the two sums.

Plain argmax cycles on ties, and a multiple of |u| is too small where rewards cancel.
"""


def step_limit(n_states: int) -> int:
    """A round can improve as few as one state, in the search for convergence and again after it."""
    return 4 * n_states + 100


class Start(NamedTuple):
    """Where policy iteration begins. Nothing in it is trusted: a poor guess only costs rounds."""

    policy: Int[Array, "S *B"]
    utility: Float[Array, "S *B"] | None = None
    """Roughly the policy's, for an iterative solve to start from."""


class Task(NamedTuple):
    """What a solver hands to a kernel."""

    matrix: Matrix
    """K, with rows `[S,A]`."""
    reward: Float[Array, "S A *B"]
    """−inf where the action is unavailable, and NaN somewhere if the model is invalid."""
    contracting: Bool[Array, "*B"]
    """Whether every Γ in use is below 1, so that no policy can diverge."""


def task_of(mdp: MDP) -> Task:
    """The model as the kernels of control take it."""
    reward = xp.where(is_sound_pair(mdp), xp.where(mdp.available, mdp.reward, -xp.inf), xp.nan)
    return Task(discounted(mdp), reward, is_contracting(mdp))


class Problem(NamedTuple):
    """What policy iteration maximises."""

    matrix: RowChoices
    reward: Float[Array, "S A *B"]
    """−inf where the action is unavailable."""
    rounding: Float[Array, "*B"]
    """η: R + K u, as computed, is off by less than η·(|R| + K|u|)."""
    valid: Bool[Array, "*B"]

    @classmethod
    def from_task(cls, task: Task) -> "Problem":
        rounding = task.matrix.rounding()
        is_sound = rounding < 1 if on_host() else task.matrix.is_sound()
        return cls(task.matrix, task.reward, rounding, every(task.reward < xp.inf, 2) & is_sound)

    def backup(
        self, utility: Float[Array, "S *B"], share: Array | float | None = None
    ) -> Float[Array, "S A *B"]:
        """R + K u, with R moved by a signed `share` of |R|."""
        reward = self.reward if share is None else nudge(self.reward, share)
        return reward + self.matrix.apply(utility)

    def rows_sum_to(self) -> Float[Array, "S A *B"]:
        return self.matrix.apply(xp.ones_like(self.reward[:, 0]))

    def paying(self, reward: Float[Array, "S #A *B"] | float) -> "Problem":
        """The same problem with other rewards."""
        return self._replace(reward=xp.where(self.reward > -xp.inf, reward, self.reward))


def magnification(reward: Float[Array, "S A *B"]) -> Float[Array, "*B"]:
    """A power of two by which to multiply rewards that are so tiny that `size_floor` hides them."""
    limits, amounts = xp.finfo(reward.dtype), xp.where(reward > -xp.inf, xp.abs(reward), 0)
    top = largest(amounts, 2)
    is_tiny = (top > 0) & (top < size_floor(reward.dtype) / limits.eps)
    return xp.where(is_tiny, limits.tiny**-0.5, 1).astype(reward.dtype)


def nudge(x: Array, share: Array | float) -> Array:
    """x + share·|x|, which leaves −inf as it is."""
    return x * xp.where(x > 0, 1 + share, 1 - share)
