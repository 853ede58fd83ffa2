"""What was observed. Each kind is a pytree with a differentiable `loss(mdp)`."""

import copy
import dataclasses
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxgamma.errors import InputError
from jaxgamma.fitting.rows import (
    AxisLabels,
    Labels,
    any_fault,
    choices_of,
    coded,
    detach_labels,
    in_model_order,
    indices,
    out_of_range,
    policy_array,
    policy_faults,
    row_weights,
    same_length,
    segments_of,
)
from jaxgamma.model.arrays import as_array, require_count
from jaxgamma.model.dynamics import step_discount, step_reward
from jaxgamma.model.mdp import MDP, unchecked
from jaxgamma.model.replacement import discount_if_going_on
from jaxgamma.model.validation import Fault, non_negative, sums_to_one
from jaxgamma.runtime.backend import host, xp
from jaxgamma.runtime.nan_results import nan_where
from jaxgamma.runtime.placement import is_cheap_to_read, to_host
from jaxgamma.solvers.discounted.evaluation import evaluate
from jaxgamma.solvers.finite import solve_finite
from jaxgamma.solvers.soft import solve_soft
from jaxgamma.solvers.trajectories import Trajectory

E = TypeVar("E", bound=type)


def _pytree(cls: E) -> E:
    """Unflattening bypasses the constructor, so that JAX may put anything in the leaves."""
    names = [field.name for field in dataclasses.fields(cls)]

    def unflatten(static: Any, leaves: Any) -> Any:
        evidence: Any = object.__new__(cls)
        vars(evidence).update(zip(names, leaves, strict=True), _labels=static[0], steps=static[1])
        return evidence

    jax.tree_util.register_pytree_node(
        cls, lambda x: ([getattr(x, n) for n in names], (x._labels, x.steps)), unflatten
    )
    return cls


class Evidence(ABC):
    _labels: Labels = ()
    """The names and labels that its arguments had. They are matched with each model's names."""
    steps: int | None = None
    """The horizon of the agent, if it has one."""
    _by_row: ClassVar[tuple[str, ...]]
    """The fields whose first axis runs over the rows."""

    def _for(self, mdp: MDP) -> Self:
        """The same evidence, with its states and actions in the model's order."""
        if not self._labels:
            return self
        ordered = copy.copy(self)
        vars(ordered).update(in_model_order(vars(self), self._labels, mdp), _labels=())
        return ordered

    @abstractmethod
    def loss(self, mdp: MDP) -> Float[Array, ""]:
        """What a fit minimises. NaN where the model gives the evidence no finite utility."""

    @abstractmethod
    def _faults(self, mdp: MDP) -> list[Fault]: ...

    @abstractmethod
    def _row_losses(self, mdp: MDP) -> Float[Array, " N"]:
        """Of one observation in each row."""

    @abstractmethod
    def _counts(self) -> Array:
        """The observations in each row, in the shape that the user gave the rows."""

    def _n_rows(self) -> int:
        return len(getattr(self, self._by_row[0]))

    def _only(self, rows: Int[Array, " M"]) -> Self:
        """A minibatch of those rows."""
        batch, fields = copy.copy(self), {name: getattr(self, name) for name in self._by_row}
        vars(batch).update(jax.tree.map(lambda x: x[rows], fields))
        return batch

    def _reward_unit(self) -> Float[Array, ""]:
        """The size of reward that it speaks of. In a logit, that is 1."""
        return jnp.ones(())

    def _check(self, mdp: MDP) -> Bool[Array, ""]:
        return any_fault(type(self).__name__, self._for(mdp)._faults(mdp))

    def _check_where_it_is(self, mdp: MDP) -> None:
        """In NumPy if it can be, so that nothing is compiled."""
        with host(concrete := is_cheap_to_read(both := (self._for(mdp), mdp))):
            evidence, mdp = to_host(both) if concrete else both
            evidence._check(mdp)


class Likelihood(Evidence):
    """Independent choices."""

    weights: Float[Array, " N"] | None

    @abstractmethod
    def _log_likelihood(self, mdp: MDP) -> Float[Array, " N"]: ...

    def _row_losses(self, mdp: MDP) -> Array:
        return -jnp.where(self._counts() == 0, 0, self.log_likelihood(mdp))

    def _counts(self) -> Array:
        return xp.ones(self._n_rows()) if self.weights is None else self.weights

    def log_likelihood(self, mdp: MDP) -> Float[Array, " N"]:
        """The log-likelihood of each row, without its weight."""
        each = self._for(mdp)._log_likelihood(mdp)
        return nan_where(self._check(mdp) | jnp.isnan(each), each, mdp)

    def loss(self, mdp: MDP) -> Float[Array, ""]:
        """Minus the weighted sum of the log-likelihoods."""
        each = self.log_likelihood(mdp)
        if self.weights is None:
            return -each.sum()
        return -(self.weights.astype(each.dtype) * jnp.where(self.weights == 0, 0, each)).sum()

    def _check(self, mdp: MDP) -> Bool[Array, ""]:
        faults = self._for(mdp)._faults(mdp)
        if self.weights is not None:
            bad = ~((self.weights >= 0) & (self.weights < jnp.inf))
            rule = "but a weight is finite and not negative"
            faults.append(Fault(bad, "weights", self.weights, rule))
        return any_fault(type(self).__name__, faults)


def _prospect_faults(policies: Array, prefix: Array | None, mdp: MDP) -> list[Fault]:
    if mdp.batch_shape:
        raise InputError(
            f"Utilities and preferences are about one environment, not {mdp.batch_shape}. "
            "For environment e, give the evidence as lambda mdp: evidence.loss(mdp[e])."
        )
    return policy_faults("policies", policies, mdp) + policy_faults("prefix", prefix, mdp)


def _prospects(policies: Any, prefix: Any) -> dict[str, Any]:
    policies, labels = policy_array("policies", policies, "P")
    prefix, more = (None, ()) if prefix is None else policy_array("prefix", prefix, "P,H")
    same_length(policies=policies, prefix=prefix)
    return {"policies": policies, "prefix": prefix, "_labels": labels + more}


def prospect_utilities(mdp: MDP, policies: Array, prefix: Array | None) -> Float[Array, "P S"]:
    return jax.vmap(lambda policy, first: evaluate(mdp, policy, prefix=first))(policies, prefix)


@_pytree
@dataclasses.dataclass(frozen=True, init=False, eq=False)
class Utilities(Evidence):
    """Evidence for `fit`: the observed utilities of some policies.

    The loss is half the sum of the squared errors.

    Args:
        policies: P policies, as integer actions `[P,S]`, as probabilities `[P,S,A]`, or as a list
            of policies that are given by name, as for `evaluate`.
        values: The utilities, `[P,S]`, with NaN where a utility was not observed.
        prefix: For each policy, H policies that are followed first, for one step each. It is
            `[P,H,S]` or `[P,H,S,A]`. To make a prefix longer, repeat the policy itself.

    >>> seen = jg.Utilities([[0, 0, 0]], [[100, np.nan, 52]])
    >>> print(f"{seen.loss(jg.examples.cliff()):.1f}")
    2.0
    """

    policies: Array
    values: Float[Array, "P S"]
    prefix: Array | None
    _by_row = "policies", "values", "prefix"

    def __init__(self, policies: Any, values: Any, *, prefix: Any = None) -> None:
        fields, (values, labels) = _prospects(policies, prefix), detach_labels("values", values, 1)
        fields["_labels"] += labels
        vars(self).update(fields, values=jnp.asarray(as_array("values", values)))
        if self.values.ndim == 2:
            same_length(policies=self.policies, values=self.values)
        if self.policies.ndim > 1:  # Policies that are given by name have no states yet.
            self._require_a_value_for_each_state()

    def _require_a_value_for_each_state(self) -> None:
        if self.values.shape != self.policies.shape[:2]:
            raise InputError(
                f"values has shape {self.values.shape}, but it must be {self.policies.shape[:2]}."
            )

    def _faults(self, mdp: MDP) -> list[Fault]:
        self._require_a_value_for_each_state()
        rule = "but NaN marks what was not observed"
        infinite = Fault(xp.isinf(self.values), "values", self.values, rule)
        return [*_prospect_faults(self.policies, self.prefix, mdp), infinite]

    def _reward_unit(self) -> Float[Array, ""]:
        return jnp.nan_to_num(jnp.nanmean(jnp.abs(self.values)))

    def loss(self, mdp: MDP) -> Float[Array, ""]:
        """Half the sum of squared errors."""
        faulty, loss = self._check(mdp), self._row_losses(mdp).sum()
        return nan_where(faulty | jnp.isnan(loss), loss, mdp)

    def _row_losses(self, mdp: MDP) -> Array:
        ordered = self._for(mdp)
        utility = prospect_utilities(mdp, ordered.policies, ordered.prefix)
        for labels in self._labels:
            if isinstance(labels, AxisLabels) and labels.field == "values":
                utility = utility[:, labels.positions(mdp)]  # The rows keep their order.
        error = jnp.where(jnp.isnan(self.values), 0, utility - self.values.astype(utility.dtype))
        return 0.5 * error.ravel() ** 2

    def _counts(self) -> Array:
        return ~xp.isnan(self.values)


@_pytree
@dataclasses.dataclass(frozen=True, init=False, eq=False)
class Preferences(Likelihood):
    """Evidence for `fit`: N choices, each between two prospects.

    A prospect is a policy together with a start state. The probability of each choice is
    sigmoid(u(better) − u(worse)). A bad row raises a `ValueError` that names it. Under `jit`, it
    makes the loss NaN.

    Args:
        policies: P policies, as integer actions `[P,S]`, as probabilities `[P,S,A]`, or as a list
            of policies that are given by name, as for `evaluate`.
        better: The chosen prospects, `[N,2]`. Each row is the number of a policy and a start state,
            by name or by position.
        worse: The prospects that were not chosen, in the same form.
        prefix: As for `Utilities`.
        weights: How often each row counts, `[N]`.
        starts: Distributions over the states, `[K,S]`. If given, a prospect starts from one of
            these, and the second number in its row says which.

    >>> high_over_middle = jg.Preferences([[0, 0, 0]], better=[[0, 2]], worse=[[0, 1]])
    >>> print(jnp.exp(high_over_middle.log_likelihood(jg.examples.cliff())))
    [1.]
    """

    policies: Array
    better: Int[Array, "N 2"]
    worse: Int[Array, "N 2"]
    prefix: Array | None
    weights: Float[Array, " N"] | None
    starts: Float[Array, "K S"] | None
    _by_row = "better", "worse", "weights"

    def __init__(
        self,
        policies: Any,
        better: Any,
        worse: Any,
        *,
        prefix: Any = None,
        weights: Any = None,
        starts: Any = None,
    ) -> None:
        fields = _pairs(better, worse, "N,2", {1: "state"} if starts is None else {}, weights)
        prospects = _prospects(policies, prefix)
        starts, labels = detach_labels("starts", starts, 1)
        starts = None if starts is None else 1.0 * jnp.asarray(as_array("starts", starts))
        labels += fields["_labels"] + prospects["_labels"]
        vars(self).update(fields | prospects, starts=starts, _labels=labels)

    def _faults(self, mdp: MDP) -> list[Fault]:
        faults = _prospect_faults(self.policies, self.prefix, mdp)
        count, kind = mdp.n_states, "state"
        if (starts := self.starts) is not None:
            if starts.ndim != 2 or starts.shape[1] != count:
                raise InputError(f"starts has shape {starts.shape}, but it must be [K, {count}].")
            improper = ~(non_negative(starts).all(1) & sums_to_one(starts.sum(1)))
            faults.append(Fault(improper, "starts", starts, "which is not a distribution"))
            count, kind = len(starts), "start"
        for name, rows in (("better", self.better), ("worse", self.worse)):
            n_policies = len(self.policies)
            faults.append(out_of_range(f"the policy of {name}", rows[:, 0], n_policies, "policies"))
            faults.append(out_of_range(f"the {kind} of {name}", rows[:, 1], count, f"{kind}s"))
        return faults

    def _utilities(self, mdp: MDP) -> list[Float[Array, " N"]]:
        """Of the better and of the worse side of each row."""
        utility = prospect_utilities(mdp, self.policies, self.prefix)
        if (starts := self.starts) is not None:
            undefined = (jnp.isnan(utility)[:, None] & (starts > 0)).any(2)
            means = (jnp.where(jnp.isnan(utility), 0, utility)[:, None] * starts).sum(2)
            utility = jnp.where(undefined, jnp.nan, means / starts.sum(1)).astype(utility.dtype)
        return [utility[rows[:, 0], rows[:, 1]] for rows in (self.better, self.worse)]

    def _log_likelihood(self, mdp: MDP) -> Array:
        return _logit(*self._utilities(mdp))


def _pairs(better: Any, worse: Any, shape: str, kinds: Any, weights: Any) -> dict[str, Any]:
    better, labels = coded("better", better, shape, kinds)
    worse, more = coded("worse", worse, shape, kinds)
    rows = {"better": better, "worse": worse, "weights": row_weights(weights)}
    same_length(**rows)
    return rows | {"_labels": labels + more}


def _logit(better: Array, worse: Array) -> Array:
    """NaN goes in last, so that a row of weight zero cannot spoil the gradient."""
    undefined = jnp.isnan(better - worse)
    difference = jnp.where(undefined, 0, better - worse)
    return jnp.where(undefined, jnp.nan, jax.nn.log_sigmoid(difference))


@_pytree
@dataclasses.dataclass(frozen=True, init=False, eq=False)
class Segments(Likelihood):
    """Evidence for `fit`: N choices, each between two short trajectories.

    The return of a trajectory is R₀ + Γ₀R₁ + Γ₀Γ₁R₂ + …, and the probability of each choice is the
    sigmoid of the difference of the two returns. If the reward depends on the next state, a step
    earns the reward of the transition that happened. In an array, the last step has no next state,
    so it earns the mean reward.

    If the model has several environments, the first is used. A bad row raises a `ValueError` that
    names it. Under `jit`, it makes the loss NaN.

    Args:
        better: The chosen trajectories, `[N,L,2]`. Each step is a state and an action, by name or
            by position. Pad a short trajectory with −1 at its end. Or a `Trajectory` from
            `rollout`, of which the steps count that are `running`, up to the first discount of 0.
        worse: The trajectories that were not chosen, in the same form.
        weights: How often each row counts, `[N]`.

    >>> seen = jg.Segments(better=[[[2, 0], [2, 0]]], worse=[[[0, 0], [-1, -1]]])
    >>> print(f"{seen.loss(jg.examples.cliff()):.1e}")  # The returns are 37.5 and 10.
    1.1e-12
    """

    better: Int[Array, "N L 2"]
    worse: Int[Array, "N L 2"]
    weights: Float[Array, " N"] | None
    _following: tuple[Int[Array, "N L"] | None, Int[Array, "N L"] | None]
    """The next states of a side that came from a `Trajectory`."""
    _by_row = "better", "worse", "weights", "_following"

    def __init__(self, better: Any, worse: Any, *, weights: Any = None) -> None:
        (better, first), (worse, second) = map(segments_of, (better, worse))
        fields = _pairs(better, worse, "N,L,2", {0: "state", 1: "action"}, weights)
        numbered = [name for name, x in (("better", first), ("worse", second)) if x is not None]
        fields["_labels"] = tuple(x for x in fields["_labels"] if x.field not in numbered)
        vars(self).update(fields, _following=(first, second))

    def _faults(self, mdp: MDP) -> list[Fault]:
        mdp, faults = jax.tree.map(lambda x: x[0], _environments(mdp)), []
        for name, steps in (("better", self.better), ("worse", self.worse)):
            real = steps[..., 0] != -1
            state, action = xp.moveaxis(xp.where(real[..., None], steps, 0), -1, 0)
            unavailable = real & ~_picked(mdp.available, state, action)
            faults += [
                out_of_range(f"the state of {name}", state, mdp.n_states, "states"),
                out_of_range(f"the action of {name}", action, mdp.n_actions, "actions"),
                Fault(unavailable, name, steps, "and that action is unavailable there"),
                Fault(real & (xp.cumsum(~real, 1) > 0), name, steps, "but padding came before it"),
            ]
        return faults

    def _log_likelihood(self, mdp: MDP) -> Array:
        return _logit(*self._utilities(mdp))

    def _utilities(self, mdp: MDP) -> list[Float[Array, " N"]]:
        """The return of the better and of the worse side of each row."""
        mdp = _environments(mdp)[0]
        state, action, following, weight = self._weighted_steps(mdp)
        paid = jnp.where(state < 0, 0, step_reward(mdp, state, action, following))
        return list((weight * paid).sum(2))

    def _weighted_steps(self, mdp: MDP) -> tuple[Array, Array, Array, Array]:
        """The states, actions and next states, and the discount of each reward, as `[2,N,L]`."""
        length, sides = max(self.better.shape[1], self.worse.shape[1]), (self.better, self.worse)

        def joined(*each: Array) -> Array:
            widths = [(x, ((0, 0), (0, length - x.shape[1]))) for x in each]
            return xp.stack([xp.pad(x, width, constant_values=-1) for x, width in widths])

        state, action = (joined(*(x[..., i] for x in sides)) for i in range(2))
        pairs = zip(sides, self._following, strict=True)
        following = joined(*(x[:, 1:, 0] if seen is None else seen for x, seen in pairs))
        steps = state[..., :-1], action[..., :-1], state[..., 1:]
        discounts, is_seen = step_discount(mdp, *steps), [x is not None for x in self._following]
        if any(is_seen) and mdp.ends is not None:  # Such a side was seen not to end.
            unending = unchecked(mdp, discount=discount_if_going_on(mdp, as_given=False))
            going_on = step_discount(unending, *steps)
            discounts = xp.where(xp.reshape(xp.array(is_seen), (2, 1, 1)), going_on, discounts)
        so_far = xp.cumprod(xp.where(steps[2] < 0, 1, discounts), 2)
        return state, action, following, xp.pad(so_far, ((0, 0), (0, 0), (1, 0)), constant_values=1)


def _picked(x: Array, *places: Array) -> Array:
    """`x[places]`. A place that is out of range is a fault of its own."""
    return x[tuple(xp.clip(i, 0, n - 1) for i, n in zip(places, x.shape, strict=True))]


def _environments(mdp: MDP) -> MDP:
    """With exactly one batch axis."""
    if len(mdp.batch_shape) > 1:
        raise InputError(
            f"The model has batch axes {mdp.batch_shape}, but at most one, of environments."
        )
    return mdp if mdp.batch_shape else jax.tree.map(lambda x: x[None], mdp)


@_pytree
@dataclasses.dataclass(frozen=True, init=False, eq=False)
class Choices(Likelihood):
    """Evidence for `fit`: N actions of an agent who follows `solve_soft` at temperature 1.

    A bad row raises a `ValueError` that names it. Under `jit`, it makes the loss NaN. States and
    actions are given by name or by position. If the model's names are numbers that differ from
    their positions, an integer could be either, and is refused.

    Args:
        states: The state in which each choice was made, `[N]`. Or a `Trajectory` from `rollout`,
            whose `running` steps give the states, the actions and the times. `weights` and
            `environment` then have an entry for each trajectory.
        actions: The action that was chosen, `[N]`.
        weights: How often each row counts, `[N]`.
        environment: The environment in which each choice was made, `[N]`. It is needed if the model
            has a batch axis of environments.
        time: The step at which each choice was made, `[N]`, counted from 0. It goes with `steps`.
        steps: If given, the agent follows `solve_finite(mdp, steps, temperature=1)`. That is
            the model of maximum causal entropy.

    >>> coin = jg.MDP(np.ones((1, 2, 1)), reward=[[0, np.log(3)]], discount=0.5)
    >>> print(jnp.exp(jg.Choices([0, 0], [0, 1]).log_likelihood(coin)).round(3))
    [0.25 0.75]
    """

    states: Int[Array, " N"]
    actions: Int[Array, " N"]
    weights: Float[Array, " N"] | None
    environment: Int[Array, " N"] | None
    time: Int[Array, " N"] | None
    _by_row = "states", "actions", "weights", "environment", "time"

    def __init__(
        self,
        states: Any,
        actions: Any = None,
        *,
        weights: Any = None,
        environment: Any = None,
        time: Any = None,
        steps: int | None = None,
    ) -> None:
        is_rollout = isinstance(states, Trajectory)
        if is_rollout != (actions is None) or (is_rollout and time is not None):
            raise InputError("Choices takes states and actions, or one Trajectory that has both.")
        if is_rollout:
            states, actions, time, weights, environment = choices_of(states, weights, environment)
        elif (time is None) != (steps is None):
            raise InputError("Over a finite horizon, Choices needs both time and steps.")
        states, labels = coded("states", states, "N", {None: "state"})
        actions, more = coded("actions", actions, "N", {None: "action"})
        rows = {"states": states, "actions": actions, "weights": row_weights(weights)}
        for name, x in ("environment", environment), ("time", None if steps is None else time):
            rows[name] = None if x is None else indices(name, x, "N")
        same_length(**rows)
        steps = None if steps is None else require_count("steps", steps)
        vars(self).update(rows, _labels=() if is_rollout else labels + more, steps=steps)

    def _places(self) -> tuple[Array, Array, Array]:
        environment = xp.zeros_like(self.states) if self.environment is None else self.environment
        return environment, self.states, self.actions

    def _faults(self, mdp: MDP) -> list[Fault]:
        mdp, places = _environments(mdp), self._places()
        if self.environment is None and len(mdp) > 1:
            raise InputError(
                f"The model has {len(mdp)} environments, so Choices needs environment."
            )
        unavailable = ~_picked(mdp.available, *places)
        return [
            *([] if self.time is None else [out_of_range("time", self.time, self.steps, "steps")]),
            out_of_range("environment", places[0], len(mdp), "environments"),
            out_of_range("states", self.states, mdp.n_states, "states"),
            out_of_range("actions", self.actions, mdp.n_actions, "actions"),
            Fault(unavailable, "actions", self.actions, "which is unavailable in that state"),
        ]

    def _log_likelihood(self, mdp: MDP) -> Array:
        environment, *places = self._places()
        if self.time is None or self.steps is None:
            q = solve_soft(mdp).q
        else:
            q, places = solve_finite(mdp, self.steps, temperature=1).q, [self.time, *places]
        places = [environment, *places] if mdp.batch_shape else places
        log_policy = jax.nn.log_softmax(jnp.where(jnp.isnan(q), 0, q))
        return jnp.where(jnp.isnan(q), jnp.nan, log_policy)[tuple(places)]
