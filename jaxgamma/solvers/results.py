"""What the solvers return."""

import enum
import textwrap
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgamma.linalg.matrix import Cause
from jaxgamma.runtime.backend import xp
from jaxgamma.text import counted, round_up


class Status(enum.IntEnum):
    """How a solver ended. You can compare an array of statuses with any of these values.

    >>> loop = jg.markov_chain([[1]], reward=1, discount=1)
    >>> print(jg.solve(loop).status == jg.Status.DIVERGENT)
    True
    """

    OK = 0
    UNBOUNDED = 1
    DIVERGENT = 2
    NOT_CONVERGED = 3
    INVALID = 4
    INFEASIBLE = 5


def status_for(cause: Array, otherwise: Array | Status) -> Array:
    """The status for a failure that was not divergence."""
    unsolved = xp.where(cause == Cause.UNSOLVED, Status.NOT_CONVERGED, otherwise)
    return xp.where(cause == Cause.OVERFLOW, Status.INVALID, unsolved).astype(xp.int32)


RUNNING = -1
"""The status of a loop that has no verdict yet."""


def so_far(status: Any, steps: Any, max_steps: Any) -> Array:
    """A loop's status, which is `NOT_CONVERGED` if it is still running at its limit."""
    is_cut_short = (status == RUNNING) & (steps >= max_steps)
    return xp.where(is_cut_short, Status.NOT_CONVERGED, status).astype(xp.int32)


def at_the_start(valid: Array, max_steps: Any) -> Array:
    return so_far(xp.where(valid, RUNNING, Status.INVALID), 0, max_steps)


ADVICE = {
    Status.OK: "",
    Status.UNBOUNDED: (
        "Some loop gains utility and is not discounted in the long run, so no policy is best. "
        "certify(mdp).policy shows a policy that diverges. Lower its discounts or its rewards."
    ),
    Status.DIVERGENT: (
        "From some state, no policy is discounted in the long run, so no utility exists. "
        "evaluate is NaN in those states. Lower the discounts there or, if the process should stop "
        "somewhere, declare a terminal state with terminal=."
    ),
    Status.NOT_CONVERGED: (
        "The solver reached its step limit, or rounding prevents the accuracy that you asked for. "
        "Raise max_steps or tolerance, or use float64. If this call was under jit, vmap or grad, "
        "try it outside, where the solver also looks for gains below rounding."
    ),
    Status.INVALID: (
        "The model holds a bad value, or its utility overflows. To see which value is bad, build "
        "the model outside jit. To avoid overflow, rescale the rewards or use float64."
    ),
    Status.INFEASIBLE: "No policy keeps every cost within its limit. Raise a limit.",
}


class Solution(NamedTuple):
    """An optimal policy and its utility.

    Unless the status is `OK`, the numbers are NaN and the actions are −1. Printing the solution
    then says what to try.

    >>> jg.solve(jg.examples.cliff()).policy.tolist()
    [0, 1, 1]
    """

    utility: Float[Array, "... S"]
    q: Float[Array, "... S A"]
    """`q[s,a]` is the utility of taking the action a in the state s, and acting optimally from then
    on. It is −inf where the action is unavailable."""
    policy: Int[Array, "... S"] | Float[Array, "... S A"]
    """Use this and not `argmax(q)`, which may choose a tied action that never ends."""
    status: Int[Array, "..."]
    error_bound: Float[Array, "..."]
    """It bounds the error of `utility` in every state, including rounding, and also the utility
    that `policy` loses against the optimum. inf means "not proved"."""
    iterations: Int[Array, "..."]
    """The number of policies that this call evaluated, or the `steps` of `solve_finite`.

    The solver starts from a good guess and skips gains within rounding. So the count is not that of
    textbook policy iteration, and it depends on the form of the model and on the batch.
    """

    def __repr__(self) -> str:
        is_array = isinstance(self.status, jax.Array | np.ndarray)
        if not is_array or isinstance(self.status, jax.core.Tracer):
            return f"Solution(utility={self.utility!r}, status={self.status!r}, ...)"
        status = np.asarray(self.status)
        counts = {s: int((status == s).sum()) for s in Status if (status == s).any()}
        names = [f"{n} {s.name}" if status.ndim else s.name for s, n in counts.items()]
        lines = [f"Solution: {', '.join(names)}"]
        if Status.OK in counts:
            bound = np.asarray(self.error_bound)[status == Status.OK].max()
            rounds = counted(np.max(self.iterations), "iteration")
            lines[0] += f", error at most {round_up(bound):.2g}, {rounds}"
            for name in ("utility", "policy"):
                start = f"  {name:8}"
                array = np.asarray(getattr(self, name))
                lines.append(start + np.array2string(array, prefix=start, threshold=50))
        for failure in (s for s in counts if s != Status.OK):
            advice = f"{failure.name}: {ADVICE[failure]}" if status.ndim else ADVICE[failure]
            lines += textwrap.wrap(advice, 92, initial_indent="  ", subsequent_indent="  ")
        return "\n".join(lines)


class Optimum(NamedTuple):
    """A `Solution`, in which a utility of zero stands in for NaN, so that gradients stay finite."""

    utility: Float[Array, "S *B"]
    q: Float[Array, "S A *B"]
    policy: Int[Array, "S *B"]
    status: Int[Array, "*B"]
    error_bound: Float[Array, "*B"]
    iterations: Int[Array, "*B"]


OPTIMUM = Optimum("float S", "float S A", "int S", "int", "float", "int")  # type: ignore[arg-type]


def finish(found: Optimum, contracting: Array, tolerance: Array | None) -> Optimum:
    """Hold the bound to the tolerance, and erase whatever is not `OK`."""
    diverged = (found.status == Status.DIVERGENT) | (found.status == Status.UNBOUNDED)
    # Where every Γ is below 1, what looks like divergence is a radius too near 1 for the dtype.
    status = xp.where(diverged & contracting, Status.NOT_CONVERGED, found.status)
    return held_to(tolerance, found._replace(status=status))


def held_to(tolerance: Array | None, found: Optimum) -> Optimum:
    status = found.status
    if tolerance is not None:
        missed = (status == Status.OK) & ~(found.error_bound <= tolerance)
        status = xp.where(missed, Status.NOT_CONVERGED, status)
    ok = status == Status.OK
    return Optimum(
        utility=xp.where(ok, found.utility, 0),
        q=xp.where(ok, found.q, xp.nan),
        policy=xp.where(ok, found.policy, -1),
        status=status.astype(xp.int32),
        error_bound=xp.where(ok, found.error_bound, xp.nan),
        iterations=found.iterations,
    )


def is_unsettled(found: Any) -> Any:
    """Whether a solver stopped short of a verdict or of an error bound."""
    return (found.status == Status.NOT_CONVERGED) | (found.error_bound == xp.inf)
