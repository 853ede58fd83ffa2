"""A recursion over a fixed number of steps, whose model or policy may be a function of the step.

Such a function is called with Python integers. It is traced only if it is wrapped in `jax.jit`.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgamma.errors import InputError
from jaxgamma.model.batches import Batched, joint_batch_shape, run
from jaxgamma.model.mdp import MDP, require_model, unchecked
from jaxgamma.model.policy import check_policy
from jaxgamma.model.solutions import is_plan
from jaxgamma.runtime.compiling import with_options
from jaxgamma.runtime.control import scan
from jaxgamma.runtime.machine import require_memory
from jaxgamma.runtime.nan_results import stand_in_for
from jaxgamma.runtime.placement import untransformed, viewed
from jaxgamma.runtime.plan import Place

Model = MDP | Callable[[Any], MDP]


class Recursion(NamedTuple):
    """Written for one instance. `given` is the tuple of the solver's own arguments."""

    begin: Callable[..., Any]
    """(mdp, given, steps) ↦ the first state."""
    stepper: Callable[..., Callable[[Any], tuple[Any, Any]]]
    """(mdp, policy, given) ↦ a function from a state to the next, and to that step's results."""
    finish: Callable[..., Any]
    """(last state, results by step, given, inputs) ↦ the answer. `inputs` are for `nan_where`."""
    size: Callable[[MDP], int] = lambda mdp: mdp.n_states
    """How many numbers the results of one step hold."""
    backward: bool = False
    has_policy: bool = True
    needs: Place | None = None


def first_model(model: Model) -> MDP:
    """The model at step 0, which gives the shapes and the names."""
    first = model(0) if callable(model) else model
    require_model(first)
    return first


def require_room(mdp: MDP, batch: tuple[int, ...], steps: int, each: int) -> None:
    """For results of `each` numbers a step and instance."""
    numbers = steps * each * math.prod(batch)
    require_memory(f"The results of {steps:,} steps", 2 * numbers * mdp.reward.dtype.itemsize)


def unfold(
    recursion: Recursion, model: Model, first: MDP, policy: Any, steps: int, *given: Any
) -> Any:
    """The recursion's answer for every instance."""
    checked = first_policy(first, policy) if recursion.has_policy else None
    batch = joint_batch_shape(first, checked, *given)
    require_room(first, batch, steps, recursion.size(first))
    functions = [f for f in (model, policy) if callable(f)]
    if steps == 0 or not functions:
        is_planned = is_plan(policy)
        checked = _check_plan(first, policy, steps) if is_planned else checked
        through_time = _planned if is_planned else _unchanging
        one = with_options(through_time, recursion=recursion, steps=steps)
        needs = recursion.needs if steps else Place.TRACED  # NumPy could not tell the shapes.
        shares = checked is None or not (checked.batch_shape or is_planned)
        return run(one, first, checked, *given, needs=needs, steps=steps, shares=shares)
    if is_plan(policy):
        policy = _step_of(_check_plan(first, policy, steps), is_jitted(model))
    changing = _Changing(recursion, model, first, policy, steps, given, batch)
    if all(map(is_jitted, functions)):
        return changing.as_one_loop()
    return changing.step_by_step() if untransformed() else changing.stacked()


def is_jitted(f: Any) -> bool:
    return isinstance(f, jax.stages.Wrapped)


def _check_plan(mdp: MDP, solution: Any, steps: int) -> Batched:
    """The first `steps` policies of a solution of `solve_finite`."""
    plan = check_policy(mdp, solution, steps=1)
    if (length := plan.value.shape[rank := len(plan.batch_shape)]) < steps:
        raise InputError(f"policy is a plan for {length} steps, but steps is {steps}.")
    return Batched(plan.value[(slice(None),) * rank + (slice(steps),)], plan.batch_shape, "policy")


def _step_of(plan: Batched, as_one_loop: bool) -> Callable[[Any], Any]:
    steps = jnp.asarray(plan.value) if as_one_loop else viewed(plan.value)
    rank = len(plan.batch_shape)

    def policy(t: Any) -> Any:
        return Batched.of(steps[(slice(None),) * rank + (t,)], steps.ndim - rank - 1, "policy")

    return jax.jit(policy) if as_one_loop else policy


def first_policy(first: MDP, policy: Any) -> Batched:
    """The policy at step 0, or the whole plan. It gives the batch axes."""
    if not callable(policy):
        return check_policy(first, policy, steps=int(is_plan(policy)))
    with _naming_the_step(0):
        return check_policy(first, policy(0))


@contextlib.contextmanager
def _naming_the_step(t: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"At step {t}: {error}") from error


def _unchanging(mdp: MDP, policy: Any, *given: Any, recursion: Recursion, steps: int) -> Any:
    step, state = recursion.stepper(mdp, policy, given), recursion.begin(mdp, given, steps)
    found = scan(lambda x, _: step(x), state, np.arange(steps), reverse=recursion.backward)
    return recursion.finish(*found, given, (mdp, policy, given))


def _planned(mdp: MDP, plan: Any, *given: Any, recursion: Recursion, steps: int) -> Any:
    def step(state: Any, policy: Any) -> Any:
        return recursion.stepper(mdp, policy, given)(state)

    found = scan(step, recursion.begin(mdp, given, steps), plan, reverse=recursion.backward)
    return recursion.finish(*found, given, (mdp, plan, given))


def _begin(mdp: MDP, _: Any, *given: Any, recursion: Recursion, steps: int) -> Any:
    return recursion.begin(mdp, given, steps)


def _advance(state: Any, mdp: MDP, policy: Any, *given: Any, recursion: Recursion) -> Any:
    state, results = recursion.stepper(mdp, policy, given)(state)
    return state, (results, stand_in_for((mdp, policy)))


def _finish(state: Any, by_step: Any, *given: Any, recursion: Recursion) -> Any:
    results, inputs = by_step
    return recursion.finish(state, results, given, (inputs, given))


class _Moment(NamedTuple):
    """What the user's functions give for one step."""

    mdp: MDP
    policy: Batched | None

    def signature(self) -> Any:
        leaves, tree = jax.tree.flatten(self)
        return tree, [(np.shape(x), jnp.result_type(x)) for x in leaves]


class _Changing(NamedTuple):
    """The whole batch goes through time together, as the user's functions give all of it."""

    recursion: Recursion
    model: Model
    first: MDP
    policy: Any
    steps: int
    given: tuple[Any, ...]
    batch: tuple[int, ...]

    def step_by_step(self) -> Any:
        """For a plain call. It holds one step's model at a time."""
        state, by_step = self._begin(), {}
        for t in range(self.steps)[self._order()]:
            state, by_step[t] = self._advance(state, self._at_integer(t))
        in_order = map(by_step.get, range(self.steps))
        by_time = jax.tree.map(lambda *x: np.stack(x, len(self.batch)), *in_order)
        return self._each(_finish, self._own(state), self._own(by_time))

    def stacked(self) -> Any:
        """Under a transformation. Steps whose arrays have the same shapes run as one loop."""
        moments = map(self._at_integer, range(self.steps))
        groups = [list(group) for _, group in itertools.groupby(moments, _Moment.signature)]
        state, parts = self._begin(), []
        for group in groups[self._order()]:
            state, part = self._scan_over(state, group)
            parts.append(part)
        joined = jax.tree.map(lambda *x: jnp.concatenate(x), *parts[self._order()])
        return self._finish(state, joined)

    def as_one_loop(self) -> Any:
        """For functions that are wrapped in `jax.jit`."""

        @jax.jit
        def loop(first: MDP, given: tuple[Any, ...]) -> Any:
            model = self.model if callable(self.model) else first
            traced = self._replace(model=model, first=first, given=given)

            @functools.partial(jax.checkpoint, prevent_cse=False)  # A gradient rebuilds each model.
            def step(state: Any, t: Any) -> Any:
                return traced._advance(state, traced._at(t))

            times, backward = np.arange(self.steps), self.recursion.backward
            return traced._finish(*lax.scan(step, traced._begin(), times, reverse=backward))

        return loop(self.first, self.given)

    def _scan_over(self, state: Any, group: list[_Moment]) -> Any:
        models, policies = zip(*group, strict=True)
        changing = {"policy": policies} | ({"mdp": models} if callable(self.model) else {})
        rows = {name: jax.tree.map(lambda *x: jnp.stack(x), *xs) for name, xs in changing.items()}

        def step(state: Any, row: dict[str, Any]) -> Any:
            return self._advance(state, group[0]._replace(**row))

        return lax.scan(step, state, rows, len(group), reverse=self.recursion.backward)

    def _order(self) -> slice:
        return slice(None, None, -1 if self.recursion.backward else 1)

    def _at_integer(self, t: int) -> _Moment:
        with _naming_the_step(t):
            return self._at(t)

    def _at(self, t: Any) -> _Moment:
        mdp = self.model(t) if callable(self.model) else self.model
        require_model(mdp)
        now, then = ((*x.batch_shape, x.n_states, x.n_actions) for x in (mdp, self.first))
        if now != then:
            raise InputError(f"The model's batch axes, states and actions are {now}, not {then}.")
        for kind in ("states", "actions"):
            if (names := getattr(mdp, kind)) not in (None, first := getattr(self.first, kind)):
                raise InputError(f"The model's {kind} are {names}, not {first} as at step 0.")
        if not self.recursion.has_policy:
            return _Moment(mdp, None)
        choices = unchecked(self.first, available=mdp.available, terminal=mdp.terminal)
        policy = check_policy(choices, self.policy(t) if callable(self.policy) else self.policy)
        if joint_batch_shape(self._own(None), policy) != self.batch:
            raise InputError(f"policy has the batch axes {policy.batch_shape}, unlike at step 0.")
        return _Moment(mdp, policy)

    def _own(self, value: Any) -> Batched:
        """Something of which each instance has its own."""
        return Batched(value, self.batch)

    def _each(self, f: Callable[..., Any], *args: Any, **static: Any) -> Any:
        """`f(*args, *given)` for each instance."""
        one = with_options(f, recursion=self.recursion, **static)
        return run(one, *args, *self.given, needs=self.recursion.needs)

    def _begin(self) -> Any:
        instances = self._own(np.zeros(self.batch, bool))
        return self._each(_begin, self.first, instances, steps=self.steps)

    def _advance(self, state: Any, now: _Moment) -> Any:
        return self._each(_advance, self._own(state), *now)

    def _finish(self, state: Any, by_step: Any) -> Any:
        """From results whose first axis is time."""
        by_step = jax.tree.map(lambda x: jnp.moveaxis(x, 0, len(self.batch)), by_step)
        return self._each(_finish, self._own(state), self._own(by_step))
