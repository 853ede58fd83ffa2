"""Models written for QuantEcon, pymdptoolbox and Gymnasium. None of these is imported."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.sparse

from jaxgamma.errors import InputError
from jaxgamma.io.entries import Layout, require_shared_actions, sparse_rows
from jaxgamma.model.labelled import without_labels
from jaxgamma.model.labels import count_axes, has_labels
from jaxgamma.model.mdp import MDP, remembering
from jaxgamma.model.replacement import UNKNOWN
from jaxgamma.runtime.placement import cast


def from_quantecon(ddp: Any) -> MDP:
    """The model in a `quantecon.markov.DiscreteDP`, in product form or with state-action pairs.

    Sparse transitions stay sparse. To let the discount vary, call `replace` on the result. Any
    argument that is not a `DiscreteDP` raises a `TypeError`.

    >>> from types import SimpleNamespace as DiscreteDP
    >>> ddp = DiscreteDP(R=np.ones((1, 1)), Q=np.ones((1, 1, 1)), beta=0.5, s_indices=None)
    >>> print(jg.solve(jg.from_quantecon(ddp)).utility)
    [2.]
    """
    if not all(hasattr(ddp, name) for name in ("R", "Q", "beta", "s_indices")):
        raise TypeError(f"from_quantecon takes a DiscreteDP, not {type(ddp).__name__}.")
    if ddp.s_indices is None:
        return MDP(ddp.Q, ddp.R, ddp.beta)
    states, actions = np.asarray(ddp.s_indices), np.asarray(ddp.a_indices)
    pairs = ddp.Q.shape[1], int(actions.max()) + 1
    require_shared_actions(*pairs, len(states))
    if scipy.sparse.issparse(ddp.Q):
        rows, lengths = scipy.sparse.csr_array(ddp.Q), np.zeros(pairs, np.int32)
        lengths[states, actions] = np.diff(rows.indptr)
        if (np.diff(number := np.ravel_multi_index((states, actions), pairs)) < 0).any():
            rows = rows[np.argsort(number)]
        transition: Any = sparse_rows(lengths, rows.indices, rows.data)
    else:
        rows = scipy.sparse.coo_array(ddp.Q)
        steps = states[rows.row], actions[rows.row], rows.col
        transition = Layout(steps, rows.data, pairs, sparse=False).transition()
    reward = np.full(pairs, -np.inf, np.result_type(ddp.R, np.float32))
    reward[states, actions] = ddp.R
    return MDP(transition, reward, ddp.beta)


def from_toolbox(P: Any, R: Any, discount: Any, available: Any = None) -> MDP:
    """A model in pymdptoolbox's layout, in which the action comes first.

    A wrong shape or a bad value raises a `ValueError` that names its place.

    Args:
        P: `[A,S,S]`, or a sequence of A matrices `[S,S]`. Sparse ones stay sparse.
        R: `[S]`, `[S,A]`, `[A,S,S]`, or a sequence of A matrices `[S,S]`.
        discount: In any shape that `MDP` takes, with the state first.
        available: Booleans `[S,A]`. What the rows of the other actions hold is ignored.

    >>> stay, swap = np.eye(2), np.eye(2)[::-1]
    >>> print(jg.solve(jg.from_toolbox([stay, swap], [0, 1], 0.5)).utility)
    [1. 2.]
    """
    if has_labels([P, R, discount, available]):
        return _from_labelled_toolbox(P, R, discount, available)
    matrices = _matrices("P", P)
    n_states, n_actions = matrices[0].shape[0], len(matrices)
    if sparse := any(map(scipy.sparse.issparse, matrices)):
        rows = scipy.sparse.vstack([scipy.sparse.coo_array(m) for m in matrices], "coo")
        steps = rows.row % n_states, rows.row // n_states, rows.col
        layout = Layout(steps, rows.data, (n_states, n_actions), sparse=True)
        transition = layout.transition()
    else:
        transition = np.stack(matrices, 1)
    if scipy.sparse.issparse(R):
        R = R.toarray()
    if not _is_stack(R):
        if np.shape(R) not in ((), (n_states,), (n_states, n_actions)):
            raise InputError(
                f"R has shape {np.shape(R)}, "
                f"but a table of rewards is [S, A], here {n_states, n_actions}."
            )
        return MDP(transition, R, discount, available)
    rewards = _matrices("R", R)
    if (len(rewards), rewards[0].shape) != (n_actions, matrices[0].shape):
        raise InputError(f"R has {len(rewards)} matrices of shape {rewards[0].shape}, unlike P.")
    if sparse:
        stacked = scipy.sparse.vstack([scipy.sparse.csr_array(r) for r in rewards], "csr")
        paid = layout.average(stacked[rows.row, rows.col], absent=UNKNOWN)
        probability = transition.probability
        paid = cast(paid, np.result_type(stacked.dtype, probability))
    else:
        dense = [r.toarray() if scipy.sparse.issparse(r) else r for r in rewards]
        paid, probability = np.stack(dense, 1), transition
    # What a step that cannot happen pays need not be a number.
    mdp = MDP(transition, np.where(probability > 0, paid, 0), discount, available)
    return remembering(mdp, np.where(np.isnan(paid), UNKNOWN, paid))


def _from_labelled_toolbox(P: Any, R: Any, discount: Any, available: Any) -> MDP:
    """Matrices without labels get the layout of `MDP` first, as those with labels do next."""

    def state_first(name: str, stack: Any) -> Any:
        if has_labels(stack):
            return stack
        matrices = _matrices(name, stack)
        if not any(map(scipy.sparse.issparse, matrices)):
            return np.stack(matrices, 1)
        order = np.arange(len(matrices) * matrices[0].shape[0]).reshape(len(matrices), -1).T.ravel()
        return scipy.sparse.vstack(list(map(scipy.sparse.csr_array, matrices)), "csr")[order]

    by_step = count_axes(R) == 3 if has_labels(R) else _is_stack(R)
    arguments = {"P": state_first("P", P), "R": state_first("R", R) if by_step else R}
    arguments |= {"discount": discount, "available": available}
    layouts = {"P": "AST", "R": "AST" if by_step else "SAT"}
    arrays, named = without_labels(arguments, None, None, layouts=layouts)
    return MDP(*arrays, **named)


def _is_stack(R: Any) -> bool:
    """Whether it holds a matrix for each action. A sequence of sparse ones has no `ndim` of 3."""
    listed = isinstance(R, list | tuple) or getattr(R, "dtype", None) == np.dtype(object)
    return np.ndim(R[0]) == 2 if listed else np.ndim(R) == 3


def _matrices(name: str, stack: Any) -> list[Any]:
    items = [] if scipy.sparse.issparse(stack) else stack
    matrices = [m if scipy.sparse.issparse(m) else np.asarray(m) for m in items]
    shapes = sorted({m.shape for m in matrices})
    if len(shapes) != 1 or len(shapes[0]) != 2 or shapes[0][0] != shapes[0][1]:
        raise InputError(
            f"{name} must hold one square matrix [S, S] for each action, "
            f"but its shapes are {shapes}. "
            "For [S, A, S], use MDP itself."
        )
    return matrices


# Gymnasium's wrappers that step for themselves, yet change nothing within an episode.
_HARMLESS = {
    "Autoreset",
    "HumanRendering",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
    "Wrapper",
}


def from_gymnasium(env: Any, discount: Any) -> MDP:
    """The model in an environment's table `P`, with the same state and action numbers.

    No state is added: a terminating transition is marked in the model's `ends`. A time limit is not
    part of the table, so for a limited episode use `solve_finite`. Any wrapper that may change
    rewards, actions or observations is refused, and so is Taxi's fickle passenger. For the bare
    table, give `env.unwrapped`.

    Args:
        env: An environment such as FrozenLake, CliffWalking or Taxi, or its table, in which
            `P[s][a]` lists `(probability, next_state, reward, terminated)`. Keys that are not
            integers, such as tuples, become names.
        discount: For the transitions that go on, in any shape that `MDP` takes.

    >>> table = {0: {0: [(1.0, 1, 5, True)]}, 1: {0: [(1.0, 0, -1, False)]}}
    >>> print(jg.evaluate(jg.from_gymnasium(table, 0.9)).round(2))
    [5.  3.5]
    """
    bare = getattr(env, "unwrapped", env)
    table = env if isinstance(env, Mapping | list) else getattr(bare, "P", None)
    if not table:
        raise InputError(f"{env} has no transition table P. Only tabular environments have one.")
    _require_faithful(env, bare)
    rows = [(s, a, outcomes) for s, row in _items(table) for a, outcomes in _items(row)]
    for s, a, outcomes in rows:
        if any(not hasattr(x, "__len__") or len(x) != 4 for x in outcomes):
            form = "(probability, next_state, reward, terminated)"
            raise InputError(f"P[{s}][{a}] must list {form}.")
    states, actions = _numbering([s for s, _ in _items(table)]), _numbering([x[1] for x in rows])
    if states:
        for s, a, unknown in ((s, a, x[1]) for s, a, xs in rows for x in xs if x[1] not in states):
            raise InputError(f"P[{s}][{a}] names the state {unknown!r}, which P does not have.")
        rows = [(states[s], a, [(p, states[t], *x) for p, t, *x in xs]) for s, a, xs in rows]
    rows = [(s, actions.get(a, a), outcomes) for s, a, outcomes in rows]
    n_states, n_actions = len(table), 1 + max((a for _, a, _ in rows), default=0)
    transition, ending, paid = np.zeros((3, n_states, n_actions, n_states))
    reward = np.full((n_states, n_actions), -np.inf)
    for s, a, outcomes in rows:
        for state in (s, *(outcome[1] for outcome in outcomes)):
            if not 0 <= state < n_states:
                raise InputError(
                    f"P[{s}][{a}] names state {state}, but there are {n_states} states."
                )
        if outcomes:
            total = sum(p for p, *_ in outcomes)
            reward[s, a] = sum(p / total * r for p, _, r, _ in outcomes if p > 0)
        for probability, next_state, amount, terminated in outcomes:
            paid[s, a, next_state] += probability * amount if probability > 0 else 0
            transition[s, a, next_state] += probability
            ending[s, a, next_state] += probability if terminated else 0
    # One next state may be listed both as terminating and as not.
    ends = np.divide(ending, transition, out=np.zeros_like(transition), where=transition > 0)
    names = {"states": list(map(str, states)) or None, "actions": list(map(str, actions)) or None}
    mdp = MDP(transition, reward, discount, ends=ends if ends.any() else None, **names)
    unlisted = np.full_like(paid, UNKNOWN)
    return remembering(mdp, np.divide(paid, transition, out=unlisted, where=transition > 0))


def _numbering(keys: list[Any]) -> dict[Any, int]:
    """Of keys such as tuples, which become names. Integers need none."""
    are_numbers = all(isinstance(x, int | np.integer) for x in keys)
    return {} if are_numbers else {x: i for i, x in enumerate(dict.fromkeys(keys))}


def _require_faithful(env: Any, bare: Any) -> None:
    """Refuse an environment that does something other than its table says."""
    layer = env
    way_out = "For the bare table, give env.unwrapped."
    while layer is not bare:
        stepper = next((kind for kind in type(layer).__mro__ if "step" in vars(kind)), None)
        if stepper and not (stepper.__module__.startswith("gym") and stepper.__name__ in _HARMLESS):
            raise InputError(
                f"The wrapper {type(layer).__name__} may change rewards, actions or observations, "
                f"and the table P does not show that. {way_out}"
            )
        layer = getattr(layer, "env", bare)
    if getattr(bare, "fickle_passenger", False) and getattr(bare, "fickle_probability", 1):
        cause = "With fickle_passenger the destination may change, which the table P does not show."
        if env is not bare:
            raise InputError(f"{cause} {way_out}")
        warnings.warn(f"{cause} This model is of the table alone.", stacklevel=3)


def _items(table: Any) -> Any:
    return table.items() if isinstance(table, Mapping) else enumerate(table)
