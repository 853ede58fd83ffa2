"""Models and results as data frames."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.io.table import table_columns
from jaxgamma.model.arrays import as_array
from jaxgamma.model.dynamics import step_discount
from jaxgamma.model.labels import labels
from jaxgamma.model.mdp import MDP, unchecked
from jaxgamma.model.replacement import discount_if_going_on
from jaxgamma.model.solutions import in_order_of, is_solution
from jaxgamma.solvers.trajectories import Trajectory


def to_frame(mdp: Any, solution: Any = None) -> Any:
    """A model, a result or a verification's records as a pandas data frame.

    `to_frame(mdp)` has a row for each transition, and `load` can read it.

    `to_frame(mdp, solution)` has a row for each state, with its `action`, and its `utility` or its
    `gain` and `bias`. A stochastic policy has a column `p(action)` for each action. A result of
    `solve_finite` has a row for each `step` and state.

    Any other result by state, such as that of `hitting`, has a column for each field. An array
    `[S]`, `[T,S]` or `[S,A]` has the column `value`. `to_frame(mdp, trajectory)` is a log of the
    steps of a `rollout`, which `from_log` can read. Without the model, it holds numbers for names.
    In a table and in a log, the states and actions are categories, which keep the model's order.

    `to_frame(report)` takes a report of `verify(..., record=True)`. It has a row for each instance
    and claim, with the columns `instance`, `claim`, `verdict`, `error`, `tolerance` and `family`,
    and any columns that you recorded.

    A batch, an `Operator` or a solution of another shape raises a `ValueError`.

    >>> cliff = jg.examples.cliff()
    >>> print(jg.to_frame(cliff, jg.solve(cliff)))
        state  utility action
    0     low    100.0   stay
    1  middle     80.0   down
    2    high     70.0   down
    """
    import pandas

    if hasattr(mdp, "_columns"):
        return pandas.DataFrame(mdp._columns())
    if isinstance(mdp, Trajectory):
        return pandas.DataFrame(_steps(mdp, None))
    if not isinstance(mdp, MDP):
        raise InputError(
            f"to_frame takes a model, a trajectory or a report, not {type(mdp).__name__}."
        )
    if mdp.batch_shape:
        raise InputError(f"A frame holds one model, not a batch {mdp.batch_shape}. Index it.")
    if solution is None or isinstance(solution, Trajectory):
        columns = table_columns(mdp) if solution is None else _steps(solution, mdp)
        states, actions = labels(mdp.states, mdp.n_states), labels(mdp.actions, mdp.n_actions)
        for name, names in ("state", states), ("action", actions), ("next_state", states):
            # A table holds names, and a trajectory holds their numbers.
            make = pandas.Categorical if solution is None else pandas.Categorical.from_codes
            columns[name] = make(columns[name], names)
        return pandas.DataFrame(columns)
    if is_solution(solution):
        return pandas.DataFrame(_by_state(mdp, in_order_of(mdp, solution, "solution")))
    return pandas.DataFrame(_by_field(mdp, solution))


def _steps(path: Trajectory, mdp: MDP | None) -> dict[str, Any]:
    """A row for each step that was running."""
    shape = math.prod(path.state.shape[:-1]), path.state.shape[-1]
    fields = {name: np.asarray(x).reshape(shape) for name, x in path._asdict().items()}
    for walker, step in np.argwhere(fields["state"] < 0)[:1]:
        raise InputError(f"Trajectory {walker} met an unavailable action at step {step}.")
    running = fields.pop("running")
    goes_on = running[:, 1:] & (fields["state"][:, 1:] == fields["next_state"][:, :-1])
    padded = (np.pad(x, ((0, 0), (0, 1))) for x in (goes_on, ~goes_on))
    went_on, stopped = (x[:, : shape[1]][running] for x in padded)
    columns: dict[str, Any] = dict(zip(("id", "time"), np.nonzero(running), strict=True))
    columns |= {name: x[running] for name, x in fields.items()}
    step = [columns[name] for name in ("state", "action", "next_state")]
    is_cut = columns["discount"] == 0
    if mdp is None:  # Only a step that was seen to stop can have ended the episode.
        kind = np.unique(step, axis=1, return_inverse=True)[1].ravel()
        ended = is_cut & np.isin(kind, kind[stopped])
    else:
        counts = mdp.n_states, mdp.n_actions, mdp.n_states
        if any(x.max(initial=0) >= count for x, count in zip(step, counts, strict=True)):
            raise InputError("This trajectory belongs to another model.")
        chance, discount = _ending_and_discount(mdp, *(x[is_cut] for x in step))
        ended = is_cut.copy()
        ended[is_cut] = (chance == 1) | (chance > 0) & ((discount > 0) | ~went_on[is_cut])
        # A restart gives the step into a terminal state the discount 0, which is not the model's.
        restarts = np.asarray(mdp.terminal)[step[2][is_cut]] & ~ended[is_cut]
        columns["discount"][is_cut] = np.where(restarts, discount, 0)
    return columns | ({"terminated": ended} if ended.any() else {})


def _ending_and_discount(mdp: MDP, *steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The probability that each step ends the episode, and its discount if it does not."""

    def at_the_steps(x: Any) -> np.ndarray:
        model = unchecked(mdp, discount=jnp.asarray(x))
        return np.asarray(step_discount(model, *map(jnp.asarray, steps)))

    discount = at_the_steps(discount_if_going_on(mdp, as_given=False))
    return 0 * discount if mdp.ends is None else at_the_steps(mdp.ends), discount


def _by_field(mdp: MDP, result: Any) -> dict[str, Any]:
    """Of an array, or of a named tuple or a dict of arrays."""
    fields = result._asdict() if hasattr(result, "_asdict") else result
    fields = fields if isinstance(fields, Mapping) else {"value": result}
    arrays = {name: np.asarray(as_array(name, x)) for name, x in fields.items()}
    shapes, size = {x.shape for x in arrays.values()} - {()}, mdp.n_states
    shape, states = min(shapes, default=()), list(labels(mdp.states, size))
    by_pair, by_step = shape == (size, mdp.n_actions), len(shape) == 2 and shape[1] == size
    if len(shapes) != 1 or not (shape == (size,) or by_pair or by_step):
        raise InputError(
            f"A result of shape {' and '.join(map(str, sorted(shapes))) or '()'} is neither by "
            f"state nor by step and state, for a model of {size} states."
        )
    if by_pair and by_step and size > 1:
        raise InputError(
            f"A result of shape {shape} could be by step and state, or by state and action. "
            "Give one row at a time."
        )
    columns: dict[str, Any] = {"state": states}
    if by_step:
        columns = {"step": np.repeat(np.arange(shape[0]), size), "state": states * shape[0]}
    elif by_pair:
        actions = list(labels(mdp.actions, mdp.n_actions))
        columns = {"state": np.repeat(states, len(actions)), "action": actions * size}
    return columns | {name: np.broadcast_to(x, shape).ravel() for name, x in arrays.items()}


def _by_state(mdp: MDP, solution: Any) -> dict[str, Any]:
    policy, actions = np.asarray(solution.policy), labels(mdp.actions, mdp.n_actions)
    stochastic = policy.dtype.kind == "f"
    core = mdp.reward.shape[: 1 + stochastic]
    time, rank = policy.shape[: -len(core)], policy.ndim - stochastic
    if np.ndim(solution.status) or policy.shape[len(time) :] != core:
        raise InputError(
            f"solution has a policy of shape {policy.shape}, so it belongs to another model."
        )
    if not stochastic and policy.max() >= mdp.n_actions:
        raise InputError(
            f"solution takes the action {policy.max()}, so it belongs to another model."
        )
    steps = math.prod(time)
    columns: dict[str, Any] = {"step": np.repeat(np.arange(steps), mdp.n_states)} if time else {}
    columns["state"] = list(labels(mdp.states, mdp.n_states)) * steps
    for name in ("utility", "gain", "bias"):
        if np.ndim(values := getattr(solution, name, 0)) == rank:
            columns[name] = np.ravel(np.asarray(values))
    if stochastic:
        return columns | {f"p({name})": policy[..., a].ravel() for a, name in enumerate(actions)}
    return columns | {"action": [actions[a] if a >= 0 else None for a in policy.ravel()]}
