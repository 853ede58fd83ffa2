"""Whether any reward expresses some preferences or utilities, with a proof if none does.

With T and Γ fixed, a prospect's utility is x·R, where x is its discounted occupancy. `prospects.py`
finds each x, and `feasibility.py` solves the system that they make.
"""

import contextlib
import math
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgamma.errors import InputError
from jaxgamma.fitting.evidence import Preferences, Segments, Utilities, prospect_utilities
from jaxgamma.fitting.feasibility import System, by_least_squares, exact_values, strict_order
from jaxgamma.fitting.prospects import coefficients, sides_of
from jaxgamma.linalg.derivative import with_derivatives_of
from jaxgamma.model.arrays import as_array
from jaxgamma.model.batches import run
from jaxgamma.model.dynamics import without_functions
from jaxgamma.model.labels import labels
from jaxgamma.model.mdp import MDP, unchecked
from jaxgamma.model.naming import states_of
from jaxgamma.model.policy import follow_for_ever, probabilities
from jaxgamma.runtime.backend import xp
from jaxgamma.runtime.kernels import Kernel
from jaxgamma.runtime.machine import require_memory
from jaxgamma.runtime.nan_results import nan_where
from jaxgamma.runtime.placement import broadcast, known_value
from jaxgamma.runtime.plan import MEDIUM, Place
from jaxgamma.runtime.primitive import tiled
from jaxgamma.solvers.discounted.evaluation import chain_utility
from jaxgamma.solvers.results import Status
from jaxgamma.text import printable

_SHOWN_ROWS = 12
_MOST_COEFFICIENTS = 25_000_000


class Representation(NamedTuple):
    """A reward that expresses the evidence, or a proof that there is none. Printing explains it.

    >>> loop = jg.MDP(np.ones((1, 2, 1)), 0, 0.5)
    >>> print(jg.represent(loop, jg.Preferences([[0], [1]], [[1, 0]], [[0, 0]])).margin)
    4.0
    """

    mdp: MDP
    """The environment with that reward. Unless the status is `OK`, its rewards are NaN."""
    margin: Float[Array, "..."]
    """For an order, the least by which a better prospect wins, with every |R| at most 1."""
    witness: Float[Array, "... N"] | Float[Array, "... P S"]
    """If the status is `INFEASIBLE`, the weight of each row in the proof. Otherwise NaN."""
    status: Int[Array, "..."]

    def __repr__(self) -> str:
        if not isinstance(self.status, jax.Array | np.ndarray) or known_value(self.status) is None:
            return f"Representation(status={self.status!r}, ...)"
        if self.status.ndim:
            statuses, counts = np.unique(self.status, return_counts=True)
            each = (f"{n} {Status(s).name}" for s, n in zip(statuses, counts, strict=True))
            return f"Representation: {', '.join(each)}"
        return "\n".join(map(printable, _explanation(self)))


def _explanation(found: Representation) -> Iterator[str]:
    status, witness = Status(int(found.status)), np.asarray(found.witness)
    yield f"Representation: {status.name}"
    if status == Status.OK:
        margin = f", with a margin of {found.margin:.6g}" * (witness.ndim == 1)
        yield f"  The reward in .mdp expresses all of the evidence{margin}."
    elif status == Status.NOT_CONVERGED:
        yield "  Rounding cannot tell whether any reward expresses this evidence."
    elif status == Status.INVALID:
        yield "  The environment or the evidence holds a bad value, or a prospect has no utility."
    else:
        yield "  No reward expresses this evidence with these discounts. The proof uses:"
        states, used = labels(found.mdp.states, found.mdp.n_states), np.argwhere(witness)
        for place in used[:_SHOWN_ROWS]:
            row = f"row {place[0]}"
            if len(place) > 1:
                row = f"policy {place[0]} from state {states[place[1]]}"
            yield f"    {row}, with weight {witness[*place]:.4g}"
        if len(used) > _SHOWN_ROWS:
            yield f"    and {len(used) - _SHOWN_ROWS:,} more, which .witness lists."
        yield from textwrap.indent(textwrap.fill(_PROOFS[witness.ndim], 88), "  ").splitlines()


_PROOFS = {
    1: "Mixed with these weights, the better prospects take each action in each state exactly as "
    "often, after discounting, as the worse ones do. So every reward gives the two mixtures the "
    "same utility, whereas the rows say that the first mixture is better.",
    2: "With these weights, the prospects' discounted visits to each state and action sum to 0. So "
    "every reward makes the weighted sum of their utilities 0, and the given values do not.",
}


def represent(
    environment: MDP, evidence: Preferences | Segments | Utilities, *, indifferent: Any = None
) -> Representation:
    """Find a reward R(s,a) that expresses the evidence, or prove that none exists.

    The transitions and the discounts are the environment's. Its rewards are ignored, but a
    terminal state stays terminal and pays nothing. The status is `OK`, `INFEASIBLE`, or
    `NOT_CONVERGED` where rounding cannot tell. The work is done on the host, under `jit` too.

    Args:
        environment: The model, or a batch of models that share the evidence.
        evidence: `Preferences` or `Segments`, whose rows are read as strict orders, or `Utilities`,
            which must be met exactly. A row of weight 0 is left out.
        indifferent: Booleans `[N]` that mark the rows whose two sides must be equally good.

    Raises:
        ValueError: For a bad row, or a prospect that has no utility. In a batch or under `jit`, the
            status is `INVALID` instead. Also for a system of more than 25 million coefficients.

    >>> cliff = jg.examples.cliff().replace(discount=0.9)
    >>> stay, down, nan = [0, 0, 0], [0, 1, 1], np.nan
    >>> values = [[100, 0, 50], [nan, 80, 70], [nan, 70, 60]]
    >>> seen = jg.Utilities([stay, down, down], values, prefix=[[stay], [down], [stay]])
    >>> print(jg.represent(cliff, seen).status == jg.Status.INFEASIBLE)
    True
    """
    if not isinstance(environment, MDP):
        raise InputError(f"environment must be an MDP, not {type(environment).__name__}.")
    if not isinstance(evidence, Preferences | Segments | Utilities):
        kind = type(evidence).__name__
        raise InputError(f"evidence must be Preferences, Segments or Utilities, not {kind}.")
    evidence, batch = evidence._for(environment), environment.batch_shape
    is_strict = ~_check_indifferent(evidence, indifferent)
    _require_room(environment, evidence)
    if not batch:
        evidence._check_where_it_is(environment)
    reward, *rest = run(_represent, environment, evidence, is_strict, needs=Place.NUMPY)
    found = Representation(unchecked(environment, reward=reward, _timing=None), *rest)
    if not batch and known_value(found.status) == Status.INVALID:
        _refuse_divergence(environment, evidence)
    return found


def _check_indifferent(evidence: Any, indifferent: Any) -> Any:
    count = evidence._n_rows()
    if indifferent is None:
        return np.zeros(count, bool)
    if isinstance(evidence, Utilities):
        raise InputError("indifferent is for Preferences and Segments. Utilities are all exact.")
    marks = as_array("indifferent", indifferent)
    if marks.dtype != bool or marks.shape not in ((), (count,)):
        raise InputError(f"indifferent must be {count} booleans, one for each row of the evidence.")
    return broadcast(marks, (count,))


def _require_room(mdp: MDP, evidence: Any) -> None:
    if _goes_by_state(mdp, evidence):
        return
    rows = evidence.values.size if isinstance(evidence, Utilities) else evidence._n_rows()
    if isinstance(evidence, Utilities) and (values := known_value(evidence.values)) is not None:
        rows = np.count_nonzero(~np.isnan(values))
    if (size := rows * mdp.n_states * mdp.n_actions) > _MOST_COEFFICIENTS:
        raise InputError(
            f"{rows:,} rows of evidence about {mdp.n_states:,} states make {size:,} coefficients, "
            f"past the limit of {_MOST_COEFFICIENTS:,}. Use fewer rows, or use fit."
        )
    steps = 1 if (prefix := getattr(evidence, "prefix", None)) is None else 1 + prefix.shape[1]
    require_memory("The occupancies of these prospects", 64 * size * steps)


def _refuse_divergence(mdp: MDP, evidence: Any) -> None:
    if isinstance(evidence, Segments):
        return
    utility = np.asarray(prospect_utilities(mdp, evidence.policies, evidence.prefix))
    prospects = sides_of(evidence)[:, np.ravel(evidence._counts()) > 0].reshape(-1, 2)
    starts = getattr(evidence, "starts", None)
    starts = np.eye(mdp.n_states, dtype=bool) if starts is None else np.asarray(starts) > 0
    for row, state in np.argwhere(np.isnan(utility[prospects[:, 0]]) & starts[prospects[:, 1]])[:1]:
        policy = prospects[row, 0]
        raise InputError(
            f"Policy {policy} has no utility from the state {states_of(mdp).names[state]!r}, "
            "whatever the reward, because its discounted visits diverge. Lower the discounts."
        )


def _represent(mdp: MDP, evidence: Any, is_strict: Array) -> tuple[Array, ...]:
    shape = evidence.values.shape if isinstance(evidence, Utilities) else evidence.better.shape[:1]
    like = jax.ShapeDtypeStruct((*mdp.reward.shape, math.prod(shape)), mdp.reward.dtype)
    bare = without_functions(mdp)
    reward, margin, weights, status = tiled(_DECIDE, like, bare, evidence, is_strict)
    if not isinstance(evidence, Utilities):
        margin = with_derivatives_of(_weighted_margin, (mdp, evidence, reward, weights), margin)
    reward = nan_where(status != Status.OK, reward, mdp)
    witness = xp.where(status == Status.INFEASIBLE, weights, xp.nan).reshape(shape)
    return reward, nan_where(xp.isnan(margin), margin, mdp), witness, status


def _weighted_margin(params: Any) -> Array:
    """With the primal and the dual solution held still, this has the margin's derivative."""
    mdp, evidence, reward, weights = params
    better, worse = evidence._utilities(unchecked(mdp, reward=reward))
    return (weights * jnp.where(weights != 0, better - worse, 0)).sum()


def _decide(mdp: MDP, evidence: Any, is_strict: np.ndarray) -> tuple[Any, ...]:
    """The reward, the margin, the weights of the rows, and the status. In NumPy."""
    counts, dtype = np.ravel(evidence._counts()), mdp.reward.dtype
    reward, weights, used = np.zeros(mdp.reward.shape), np.zeros(len(counts)), counts > 0
    free = np.asarray(mdp.available & ~mdp.terminal[:, None])
    with contextlib.suppress(InputError):
        evidence._check(mdp)
        mdp = jax.tree.map(lambda x: x.astype(float) if x.dtype.kind == "f" else x, mdp)
        eps = float(np.finfo(float).eps)
        if isinstance(evidence, Utilities):
            dtypes = dtype, np.result_type(evidence.values, np.float32)
            eps = float(max(np.finfo(x).eps for x in dtypes))
        if _goes_by_state(mdp, evidence) and (found := _state_by_state(mdp, evidence, free, eps)):
            return found
        rows, rounding = (x[:, free.ravel()] for x in coefficients(mdp, evidence, used))
        system = System(rows, rounding * (eps / np.finfo(float).eps), eps)
        if isinstance(evidence, Utilities):
            found = exact_values(system, np.ravel(evidence.values)[used].astype(float), dtype)
        else:
            found = strict_order(system, is_strict[used], dtype)
        reward[free], margin, weights[used], status = found
        return reward, margin, weights, status
    return reward, np.nan, weights, Status.INVALID


def _goes_by_state(mdp: MDP, evidence: Any) -> bool:
    """Whether the model is large, and the evidence gives whole utilities of stationary policies."""
    if not isinstance(evidence, Utilities) or evidence.prefix is not None or mdp.n_states <= MEDIUM:
        return False
    return (values := known_value(evidence.values)) is not None and not np.isnan(values).any()


def _state_by_state(mdp: MDP, evidence: Utilities, free: np.ndarray, eps: float) -> tuple[Any, ...]:
    """Each policy's reward is u − M u, so each state has a small system of its own."""
    chains = [follow_for_ever(mdp, policy) for policy in evidence.policies]
    if any(chain_utility(chain)[1].any() for chain in chains):
        raise InputError
    matrices, values = [chain.matrix for chain in chains], np.asarray(evidence.values, float)
    pairs = list(zip(matrices, values, strict=True))
    paid = np.array([u - matrix.apply(u) for matrix, u in pairs]).T
    sizes = np.array([abs(u) + matrix.apply(abs(u)) for matrix, u in pairs]).T
    weights = np.stack([probabilities(mdp, policy) * free for policy in evidence.policies], 1)
    reward, proof, status = by_least_squares(weights, paid, sizes, eps)
    # Weights y on the rewards are weights y − Mᵀ y on the utilities.
    proof = np.array([y - m.transpose().apply(y) for m, y in zip(matrices, proof.T, strict=True)])
    return reward, np.nan, proof.ravel() / (abs(proof).sum() or 1), status


_DECIDE = Kernel(_decide, ("float S A", "float", "float K", "int"), in_numpy=True)
