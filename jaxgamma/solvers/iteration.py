"""Policy iteration over the policies whose utility exists. Everything here has lanes.

A state may also hold `STOP`, which leads nowhere. Where the first policy diverges, states stop.
While any does, stopping costs 1 and nothing else is paid, so the iteration looks for a way never
to stop; once none does, the real rewards take over. If some still stop at the end, no convergent
policy exists.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxgamma.batching import repeat, when
from jaxgamma.linalg.lanes import best, choose
from jaxgamma.linalg.matrix import Matrix, Series
from jaxgamma.model.dynamics import discounted, is_valid
from jaxgamma.model.mdp import MDP
from jaxgamma.solvers.results import Status

STOP = -1

# An action replaces another only if it gains this many eps of the sizes of the two sums. Plain
# argmax cycles on ties, and a multiple of |u| is too small where rewards cancel.
_MARGIN = 4
# In exact arithmetic every round raises some utility above all before it. After this many rounds
# in which none rose, the gains are rounding.
_PATIENCE = 3


class Problem(NamedTuple):
    matrix: Matrix
    """K, with rows `[S,A]`."""
    reward: Float[Array, "S A B"]
    available: Bool[Array, "S A B"]
    rounding: Float[Array, " B"]
    """η: R + K u, as computed, is off by less than η·(|R| + K|u|)."""
    valid: Bool[Array, " B"]

    def backup(self, reward: Array, utility: Float[Array, "S B"]) -> Float[Array, "S A B"]:
        return jnp.where(self.available, reward + self.matrix.apply(utility), -jnp.inf)

    def paying(self, reward: Float[Array, "S B"]) -> "Problem":
        """The same problem, with a reward that depends on the state alone."""
        return self._replace(reward=jnp.broadcast_to(reward[:, None], self.reward.shape))


def pose(mdp: MDP) -> Problem:
    matrix = discounted(mdp)
    rounding = (matrix.roundings() + 2) * jnp.finfo(mdp.reward.dtype).eps
    return Problem(matrix, mdp.reward, mdp.available, rounding, is_valid(mdp) & (rounding > 0))


def step_limit(n_states: int) -> int:
    """Good news may travel one state a round: once to find a convergent policy, once to improve."""
    return 4 * n_states + 100


class Outcome(NamedTuple):
    policy: Int[Array, "S B"]
    """The last one evaluated: the best, or else the one that shows what went wrong."""
    series: Series
    status: Int[Array, " B"]
    steps: Int[Array, " B"]


class _State(NamedTuple):
    outcome: Outcome
    running: Bool[Array, " B"]
    previous: Int[Array, "S B"]
    """The last policy that converged."""
    gain: Float[Array, "S B"]
    """What the switch from `previous` promised."""
    spread: Float[Array, "S B"]
    """Of `previous`."""
    record: Float[Array, "S B"]
    stalls: Int[Array, " B"]
    overflow: Bool[Array, " B"]


def iterate(
    problem: Problem, policy: Int[Array, "S B"], max_steps: Array | int, *, recover: bool = True
) -> Outcome:
    """Improve `policy`, in the valid lanes. Without `recover`, the first divergence ends it."""
    eps = jnp.finfo(problem.reward.dtype).eps

    def step(state: _State) -> _State:
        policy, running = state.outcome.policy, state.running
        searching = (policy == STOP).any(0) if recover else jnp.zeros_like(running)
        reward = jnp.where(searching, 0, problem.reward)
        matrix = problem.matrix.take(policy)
        paid = jnp.where(policy == STOP, -1, choose(reward, policy))
        series = matrix.series(paid)
        diverges = series.failed.any(0)

        utility, margin = series.total, _MARGIN * eps * series.size
        least, action = best(problem.backup(reward - _MARGIN * eps * jnp.abs(reward), utility - margin))
        gain = least - (paid + _MARGIN * eps * jnp.abs(paid) + matrix.apply(utility + margin))
        proposal = jnp.where((gain > 0) & ~diverges, action, policy)

        was_searching = (state.previous == STOP).any(0)
        record = jnp.where(was_searching & ~searching, -jnp.inf, state.record)
        stalls = jnp.where((utility > record + margin).any(0), 0, state.stalls + 1)
        if recover:

            def undo() -> Array:
                """Take back the switches that led to divergence, if rounding could explain them."""
                error = problem.rounding * (state.spread + matrix.apply(state.spread))
                doubtful = was_searching | ~(state.gain > error)
                return jnp.where(series.failed & doubtful, state.previous, policy)

            proposal = when(diverges & running, undo, proposal)
            all_undone = (proposal == state.previous).all(0)
            stalls = jnp.where(diverges, state.stalls + _PATIENCE * all_undone, stalls)

        done = (proposal == policy).all(0) | ~diverges & (stalls >= _PATIENCE)
        overflow = state.overflow | series.overflow
        status = jnp.where(diverges, Status.UNBOUNDED, jnp.where(searching, Status.DIVERGENT, Status.OK))
        status = jnp.where(jnp.where(diverges, series.overflow, searching & overflow), Status.INVALID, status)
        status = jnp.where(running & done, status.astype(jnp.int32), state.outcome.status)
        steps = state.outcome.steps + running
        running = running & ~done & (steps < max_steps)
        # A finished lane keeps its policy, so evaluating it again changes nothing.
        return _State(
            Outcome(jnp.where(running, proposal, policy), series, status, steps),
            running,
            previous=jnp.where(diverges, state.previous, policy),
            gain=jnp.where(diverges, state.gain, gain),
            spread=jnp.where(diverges, state.spread, series.spread),
            record=jnp.where(diverges, state.record, jnp.maximum(record, utility)),
            stalls=stalls,
            overflow=overflow,
        )

    zeros, count = jnp.zeros_like(problem.reward[:, 0]), jnp.zeros_like(policy[0])
    never = jnp.zeros_like(problem.valid)
    status = jnp.where(problem.valid, Status.NOT_CONVERGED, Status.INVALID).astype(jnp.int32)
    start = _State(
        Outcome(policy, Series(zeros, zeros, zeros, zeros > 0, never), status, count),
        running=problem.valid & (count < max_steps),
        previous=jnp.full_like(policy, STOP),
        gain=zeros,
        spread=zeros,
        record=zeros - jnp.inf,
        stalls=count,
        overflow=never,
    )
    return repeat(lambda state: state.running, step, start).outcome


def greedy(problem: Problem, utility: Float[Array, "S B"]) -> Int[Array, "S B"]:
    """The best action in each state if `utility` follows; an available one whatever it holds."""
    lowest = jnp.finfo(utility.dtype).min
    q = problem.reward + problem.matrix.apply(utility)
    return best(jnp.where(problem.available, jnp.where(q > lowest, q, lowest), -jnp.inf))[1]


def guess_utility(problem: Problem) -> Float[Array, "S B"]:
    """Three Bellman sweeps, extrapolated as a geometric series. They save whole eliminations."""
    first = best(jnp.where(problem.available, problem.reward, -jnp.inf))[0]
    second = best(problem.backup(problem.reward, first))[0]
    third = best(problem.backup(problem.reward, second))[0]
    ratio = jnp.abs(third - second).sum(0) / jnp.abs(second - first).sum(0)
    ratio = jnp.where(ratio < 0.99, ratio, 0.99)
    return third + (third - second) * ratio / (1 - ratio)
