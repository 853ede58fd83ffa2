"""Whether every policy's utility exists, with evidence either way."""

from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int

from jaxgamma.linalg.lanes import best, first_near_best, largest
from jaxgamma.model.batches import run
from jaxgamma.model.mdp import MDP, require_model, unchecked
from jaxgamma.runtime.backend import xp
from jaxgamma.runtime.control import repeat
from jaxgamma.runtime.kernels import Kernel
from jaxgamma.runtime.nan_results import nan_where
from jaxgamma.runtime.primitive import tiled
from jaxgamma.solvers.discounted.evaluation import with_derivative
from jaxgamma.solvers.discounted.iteration import iterate
from jaxgamma.solvers.discounted.problem import Problem, Task, step_limit, task_of
from jaxgamma.solvers.discounted.ties import TIE
from jaxgamma.solvers.discounted.warm_start import warm_start
from jaxgamma.solvers.results import Status


class Certificate(NamedTuple):
    """The result of `certify`: whether a model is admissible, with evidence either way.

    >>> print(jg.certify(jg.examples.slippery_cliff(discount=2.5)).policy[2])  # stay high
    0
    """

    admissible: Bool[Array, "..."]
    weights: Float[Array, "... S"]
    """The proof for an admissible model: w > 0 with Γ·T·w < w at every action. Otherwise NaN."""
    policy: Int[Array, "... S"]
    """A policy that diverges or, in an admissible model, the policy with the longest horizon."""


def certify(mdp: MDP) -> Certificate:
    """Decide whether a model is admissible, which means that every policy has a utility.

    That is so if and only if some weights w > 0 have Γ·T·w < w at every available action. Policy
    iteration with all rewards set to 1 ends either with such weights or at a policy that diverges,
    so the policies are not enumerated.

    A model whose spectral radius is 1 within rounding is not admissible, unless every Γ is below 1.
    A model that holds a bad value is not admissible either. If nothing could be decided,
    `admissible` is False, the weights are NaN and the policy is −1.

    >>> print(jg.certify(jg.examples.slippery_cliff()).admissible)
    True
    """
    require_model(mdp)
    return run(_certify, mdp, shares=True)


def _certify(mdp: MDP) -> Certificate:
    admissible, weights, policy, paid = tiled(_DECIDE, mdp.reward, task_of(mdp))
    paying = unchecked(mdp, reward=xp.broadcast_to(paid[:, None], mdp.reward.shape))
    weights = with_derivative(paying, xp.where(paid > 0, policy, -1), weights)
    return Certificate(admissible, nan_where(~admissible, weights, mdp), policy)


# The horizon h has K h ≤ h − 1, which rounding hides once h is huge, as after 70 steps of Γ = 2.
# With h as the reward, the slack is h itself.
_PASSES = 3


class Decision(NamedTuple):
    """A `Certificate`, with zeros for NaN."""

    admissible: Bool[Array, "*B"]
    weights: Float[Array, "S *B"]
    policy: Int[Array, "S *B"]
    paid: Float[Array, "S *B"]
    """The reward under which `weights` is the policy's utility, or zero if there is none."""


DECISION = Decision("bool", "float S", "int S", "float S")  # type: ignore[arg-type]


class _Pass(NamedTuple):
    evidence: Decision
    running: Bool[Array, "*B"]
    passes: Int[Array, "*B"]


def _decide(task: Task) -> Decision:
    """The optimum under rewards of 1 is the longest horizon. An invalid task stays so."""
    task = task._replace(reward=xp.where(xp.isfinite(task.reward), 1, task.reward))
    problem, start = Problem.from_task(task), warm_start(task.matrix, task.reward)
    ones, first = xp.ones_like(task.reward[:, 0]), start.policy

    def attempt(last: _Pass) -> _Pass:
        paid = last.evidence.weights
        posed = problem.paying(paid[:, None])._replace(valid=last.running)
        resumed = start._replace(policy=last.evidence.policy)
        found = iterate(posed, resumed, step_limit(len(ones)), recover=False)
        weights, ok = found.series.total, found.status == Status.OK
        ahead = problem.paying(0.0).backup(weights)
        ratio = largest(best(ahead)[0] / weights)
        policy = xp.where(found.status == Status.NOT_CONVERGED, -1, found.policy)
        policy = xp.where(ok & (ratio < 1), first_near_best(paid[:, None] + ahead, TIE), policy)
        running = ok & ~(ratio * (1 + problem.rounding) < 1) & (last.passes + 1 < _PASSES)
        return _Pass(Decision(ok & (ratio < 1), weights, policy, paid), running, last.passes + 1)

    unknown = Decision(xp.zeros_like(problem.valid), ones, first, ones)
    untried = _Pass(unknown, problem.valid, 0 * first[0])
    found = repeat(lambda x: x.running, attempt, untried).evidence
    # Where every Γ is below 1, weights of 1 are a proof, however near 1 the radius is.
    plain = ~found.admissible & problem.valid & task.contracting
    policy = xp.where(plain & (found.policy < 0), first, found.policy)
    weights = xp.where(found.admissible, found.weights, plain)
    paid = xp.where(found.admissible, found.paid, 0)
    return Decision(found.admissible | plain, weights, xp.where(problem.valid, policy, -1), paid)


_DECIDE = Kernel(_decide, DECISION, shares=True)
