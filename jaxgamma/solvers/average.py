"""The best long-run reward for each unit of time, by Howard's policy iteration.

With durations τ, a policy's gain g and bias b solve g = P g and b = r − τ g + P b. The gain may
differ between closed classes, so a round first looks for a higher gain, and then for a higher bias.

The iteration is written once, without lanes, for three kinds of arithmetic: elimination in full for
small models, sparse LU for large ones, and long decimals where floats cannot prove the answer.
"""

import contextlib
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxgamma.linalg import long_run
from jaxgamma.linalg.decimals import DIGITS, Budget, Unsolved, decimal_cycles, digits
from jaxgamma.linalg.derivative import with_derivatives_of
from jaxgamma.linalg.lanes import choose, first_true
from jaxgamma.model import dynamics
from jaxgamma.model.batches import run
from jaxgamma.model.episodes import count_with_copies, extended, with_copies
from jaxgamma.model.mdp import MDP, unchecked
from jaxgamma.model.policy import moves
from jaxgamma.model.solutions import with_names_of
from jaxgamma.runtime.backend import on_host, stop_gradient, xp
from jaxgamma.runtime.compiling import with_options
from jaxgamma.runtime.control import highest, repeat
from jaxgamma.runtime.kernels import Kernel
from jaxgamma.runtime.nan_results import nan_where
from jaxgamma.runtime.placement import cast, is_concrete
from jaxgamma.runtime.plan import Place, Plan
from jaxgamma.runtime.primitive import tiled
from jaxgamma.solvers.arguments import check_duration, check_limits, masked_duration
from jaxgamma.solvers.discounted.solve import optimum
from jaxgamma.solvers.results import Status, is_unsettled

ByPair = Float[Array, "S A"]

# An error bound is judged as a share of the largest reward for each unit of time.
_ACCURATE = 0.6  # Up to eps to this power, more digits are not worth their time.
_USEFUL = 1e-3  # Beyond this share, the result is no answer.
_WORK_FOR_A_BOUND, _WORK_FOR_AN_ANSWER = 10**6, 3 * 10**7  # Decimal operations.


class Average(NamedTuple):
    """The result of `solve_average`: a policy with the best gain.

    Unless the status is `OK`, the numbers are NaN and the actions are −1.

    >>> print(jg.solve_average(jg.markov_chain([[0, 1], [1, 0]], reward=[1, 3])).bias)
    [-0.5  0.5]
    """

    gain: Float[Array, "... S"]
    """The long-run reward for each unit of time, from each state."""
    bias: Float[Array, "... S"]
    """The policy's total reward beyond its gain. Its mean over time is 0 in each closed class."""
    policy: Int[Array, "... S"]
    status: Int[Array, "..."]
    error_bound: Float[Array, "..."]
    """It bounds the error of `gain`, and what `policy` loses in gain. Gains that agree within
    rounding count as equal."""
    iterations: Int[Array, "..."]
    """The number of policies that were evaluated."""


def solve_average(mdp: MDP, *, duration: Any = None, max_steps: Any = None) -> Average:
    """The best long-run average reward from each state, without discounting.

    Chains may be periodic, and may have several closed classes with different gains. Nothing is
    earned after the end of an episode. If actions tie, the policy has the lowest-numbered of them.
    Derivatives are those of the policy found.

    The status is `NOT_CONVERGED` if the solver reaches `max_steps`, or if the chain mixes so slowly
    that no useful error bound can be proved.

    Args:
        mdp: The model.
        duration: The mean time that a step takes, which must be above 0. It is a number, `[S]`, a
            dict by state, or `[...,S,A]`. The reward is that of the whole step. The default is 1,
            or the mean time to the next jump in a model from `from_rates`.
        max_steps: As for `solve`.

    >>> print(jg.solve_average(jg.examples.cliff()).gain)
    [10. 10. 25.]
    """
    duration = check_duration(mdp, duration)
    arguments = mdp, duration, check_limits(mdp, None, max_steps)[1]
    one = with_options(_solve_average, calls_back=not is_concrete(arguments))
    needs = None if count_with_copies(mdp) <= long_run.FEW_STATES else Place.NUMPY
    return with_names_of(mdp, run(one, *arguments, is_unsettled=is_unsettled, needs=needs))


def _solve_average(mdp: MDP, duration: Array, max_steps: Array, calls_back: bool) -> Average:
    """What floats cannot prove goes to NumPy. A plain call hands it over itself."""
    inputs, (duration, timed) = (mdp, duration), masked_duration(mdp, duration)
    own, duration, mdp = slice(mdp.n_states), extended(mdp, duration, 1), with_copies(mdp)
    valid = dynamics.is_valid(mdp) & timed
    reward = mdp.reward if mdp._timing is None else mdp._timing.undiscounted_reward
    model = unchecked(dynamics.with_constant_discount(mdp, 1), reward=xp.where(valid, reward, 0))
    fixed, *constants = stop_gradient((model, duration, max_steps))
    kernel = _CALLING_BACK if calls_back else _IN_FULL
    kernel = _IN_NUMPY if on_host() or mdp.n_states > long_run.FEW_STATES else kernel
    found = tiled(kernel, mdp.reward, dynamics.without_functions(fixed), *constants)
    status = xp.where(valid, found.status, xp.int32(Status.INVALID))
    failed = status != Status.OK
    params = model, duration, found.policy, found.roots | failed
    values = xp.where(failed, 0, found.gain), xp.where(failed, 0, found.bias)
    values = with_derivatives_of(_differentiable, params, values)
    gain, bias = (nan_where(failed, x, inputs) for x in values)
    policy, bound = xp.where(failed, -1, found.policy), xp.where(failed, xp.nan, found.error_bound)
    return Average(gain[own], bias[own], policy[own], status, bound, found.iterations)


def _differentiable(params: tuple[MDP, Array, Array, Array]) -> tuple[Array, Array]:
    mdp, duration, policy, roots = params
    matrix, reward, _ = moves(mdp, policy)
    cycles = long_run.differentiable_cycles(matrix, roots, reward)
    return long_run.gain_and_bias(cycles, reward, choose(duration, policy))


class Change(NamedTuple):
    """The change of x in one step. Summing differences keeps tiny probabilities from vanishing."""

    mean: ByPair
    """Σ P·(x' − x)."""
    absolute: ByPair
    """Σ P·|x' − x|."""
    doubt: ByPair
    """Σ P·(size' + size), where x' differs from x."""


class _Problem(NamedTuple):
    """A model in one kind of arithmetic."""

    reward: ByPair
    duration: ByPair
    available: Bool[Array, "S A"]
    rounding: Any
    change: Callable[[long_run.Vector, long_run.Vector], Change]
    """Takes a vector x and the scale of its rounding error, and returns their `Change`."""
    cycles: Callable[[Int[Array, " S"]], tuple[long_run.Cycles, Array]]
    """Of a policy, and whether they are sound."""


class _Result(NamedTuple):
    gain: long_run.Vector
    bias: long_run.Vector
    policy: Int[Array, " S"]
    status: Int[Array, ""]
    error_bound: Float[Array, ""]
    iterations: Int[Array, ""]
    roots: Bool[Array, " S"]


class _State(NamedTuple):
    result: _Result
    running: Bool[Array, ""]
    ties_are_broken: Bool[Array, ""]


def _iterate(problem: _Problem, policy: Array, max_steps: Array, done: Any = 0) -> _Result:
    """Policy iteration, after `done` rounds in another kind of arithmetic.

    Once no action is better, every state takes its first tied action, and the search goes on.
    """

    def step(state: _State) -> _State:
        policy, number = state.result.policy, state.result.iterations + 1
        cycles, sound = problem.cycles(policy)
        found = _evaluate_policy(problem, policy, cycles)
        better, loses_no_gain, tied = _improve(problem, policy, found)
        bound = _error_bound(problem, policy, found, loses_no_gain)
        sound &= (xp.abs(bound + found.bias) < xp.inf).all()
        is_best = (better == policy).all()
        may_break_ties = is_best & ~state.ties_are_broken & (number < max_steps)
        better = xp.where(may_break_ties, first_true(tied), better)
        changes = (better != policy).any()
        status = xp.where(sound & ~changes, Status.OK, Status.NOT_CONVERGED).astype(xp.int32)
        policy = xp.where(sound, better, policy)
        result = _Result(found.gain, found.bias, policy, status, bound, number, cycles.roots)
        goes_on = sound & changes & (number < max_steps)
        return _State(result, goes_on, state.ties_are_broken | is_best)

    zeros, count = xp.zeros_like(problem.reward[:, 0]), xp.zeros_like(policy[0])
    status, count = count + Status.NOT_CONVERGED.value, count + done
    first = _Result(zeros, zeros, policy, status, zeros[0], count, zeros > 0)
    return repeat(lambda x: x.running, step, _State(first, count < max_steps, count < 0)).result


class _Evaluation(NamedTuple):
    gain: long_run.Vector
    bias: long_run.Vector
    gain_size: long_run.Vector
    """The gain of the absolute rewards, which sets the scale of rounding errors."""
    paid: ByPair
    """|r| + τ·|g|, on the same terms."""
    of_gain: Change
    of_bias: Change
    residual: ByPair
    """r − τ g + P b − b."""


def _evaluate_policy(problem: _Problem, policy: Array, cycles: long_run.Cycles) -> _Evaluation:
    reward, duration = choose(problem.reward, policy), choose(problem.duration, policy)
    gain, bias = long_run.gain_and_bias(cycles, reward, duration)
    gain_size = cycles.rate(xp.abs(reward), duration)
    paid = xp.abs(problem.reward) + problem.duration * gain_size[:, None]
    bias_size = xp.where(cycles.roots, 0, cycles.until_root(choose(paid, policy))) + xp.abs(bias)
    of_gain, of_bias = problem.change(gain, gain_size), problem.change(bias, bias_size)
    residual = problem.reward - problem.duration * gain[:, None] + of_bias.mean
    return _Evaluation(gain, bias, gain_size, paid, of_gain, of_bias, residual)


def _improve(problem: _Problem, policy: Array, found: _Evaluation) -> tuple[Array, ...]:
    """A policy better in gain or else in bias, the actions that lose no gain, and the tied ones."""

    def beyond_own(x: ByPair, doubt: ByPair) -> tuple[ByPair, ByPair]:
        noise = problem.rounding * (doubt + choose(doubt, policy)[:, None])
        return x - choose(x, policy)[:, None], noise

    rise, noise = beyond_own(found.of_gain.mean, found.of_gain.doubt)
    higher, tied = problem.available & (rise > noise), problem.available & (rise >= -noise)
    advantage, noise = beyond_own(found.residual, found.paid + found.of_bias.doubt)
    improves = xp.where(higher.any(), higher, tied & (advantage > noise))
    best = xp.where(improves, xp.where(higher.any(), rise, advantage), -xp.inf).argmax(1)
    better = xp.where(improves.any(1), best, policy).astype(policy.dtype)
    return better, tied, tied & (advantage >= -noise)


def _error_bound(problem: _Problem, policy: Array, found: _Evaluation, tied: Array) -> Array:
    """For any b, the optimal gain and this policy's gain are each within max(residual/τ) of g."""
    eta, own = problem.rounding, policy[:, None] == xp.arange(tied.shape[1])
    slack = xp.where(own, xp.abs(found.residual), found.residual)
    slack += eta * (found.paid + found.of_bias.absolute)
    each = highest(xp.where(tied, slack / problem.duration, 0)) + eta * highest(found.gain_size)
    return 2 * each


def _is_within(share: float, mdp: MDP, duration: Array, found: _Result) -> Array:
    """Whether it is `OK`, with an error bound of at most that share of the policy's rewards."""
    scale = xp.abs(choose(mdp.reward / duration, found.policy)).max()
    return (found.status == Status.OK) & (found.error_bound <= share * scale)


def _greedy(mdp: MDP, duration: Array) -> Array:
    return xp.where(mdp.available, mdp.reward / duration, -xp.inf).argmax(1).astype(xp.int32)


def _in_full(mdp: MDP, duration: Array, max_steps: Array) -> _Result:
    """For a small model. It gives up unless its answer is accurate."""
    rows = dynamics.undiscounted(mdp).in_full()

    def change(x: long_run.Vector, size: long_run.Vector) -> Change:
        step = x[None] - x[:, None]
        doubt = xp.where(step == 0, 0, size[None] + size[:, None])
        return Change(*((rows * y[:, None]).sum(-1) for y in (step, xp.abs(step), doubt)))

    def cycles(policy: Array) -> tuple[long_run.Cycles, Array]:
        visits = long_run.count_visits(choose(rows, policy))
        return visits.cycles(), visits.sound

    rounding = (len(rows) + 4) * float(xp.finfo(rows.dtype).eps)
    problem = _Problem(mdp.reward, duration, mdp.available, rounding, change, cycles)
    found = _iterate(problem, _greedy(mdp, duration), max_steps)
    accurate = _is_within(float(xp.finfo(rows.dtype).eps) ** _ACCURATE, mdp, duration, found)
    return found._replace(status=xp.where(accurate, found.status, xp.int32(Status.NOT_CONVERGED)))


def _in_numpy(mdp: MDP, duration: Any, max_steps: Any) -> _Result:
    """Each kind of arithmetic goes on from the policy of the one before."""
    eps = float(np.finfo(mdp.reward.dtype).eps)
    if mdp.n_states <= long_run.FEW_STATES:
        found = _in_full(mdp, duration, max_steps)
        if found.status == Status.OK or found.iterations >= max_steps:
            return found
        policy, done = found.policy, found.iterations
    else:
        policy, done = _patient_policy(mdp, duration), xp.int32(0)
    rows = dynamics.transition_rows(mdp)
    found = _iterate(_sparse_problem(rows, mdp, duration), policy, max_steps, done)
    if not _is_within(eps**_ACCURATE, mdp, duration, found) and found.iterations < max_steps:
        is_useful = _is_within(_USEFUL, mdp, duration, found)
        work = _WORK_FOR_A_BOUND if is_useful else _WORK_FOR_AN_ANSWER
        with contextlib.suppress(Unsolved), digits(DIGITS):
            problem = _sparse_problem(rows, mdp, duration, Budget(work))
            found = _iterate(problem, found.policy, max_steps, found.iterations)
    gain, bias, bound = (cast(x, float) for x in (found.gain, found.bias, found.error_bound))
    found = found._replace(gain=gain, bias=bias, error_bound=bound + eps * np.abs(gain).max())
    fits = (np.abs(bias) <= np.finfo(mdp.reward.dtype).max).all()
    is_answer = fits and _is_within(_USEFUL, mdp, duration, found)
    return found if is_answer else found._replace(status=xp.int32(Status.NOT_CONVERGED))


def _patient_policy(mdp: MDP, duration: Any) -> Array:
    """The optimum at a discount near 1, which is found in far fewer rounds."""
    eps, typical = np.finfo(mdp.reward.dtype).eps, np.median(duration[mdp.available])
    impatience = max(0.1 / mdp.n_states, eps**0.5) * duration / typical
    patient = optimum(unchecked(mdp, discount=(1 / (1 + impatience)).astype(mdp.reward.dtype)))
    return patient.policy if patient.status == Status.OK else _greedy(mdp, duration)


def _sparse_problem(rows: Any, mdp: MDP, duration: Any, budget: Budget | None = None) -> _Problem:
    """In float64 or, given a budget of operations, in arrays of decimals."""
    from jaxgamma.linalg.balance import Classes, sparse_cycles  # Small models do not need SciPy.
    from jaxgamma.linalg.graph import row_numbers

    pair, (n_states, n_actions) = row_numbers(rows), mdp.reward.shape
    source, target = pair // n_actions, rows.indices
    numbers = [x.astype(float) for x in (rows.data, mdp.reward, duration)]
    rounding: Any = (np.diff(rows.indptr).max() + 8) * np.finfo(float).eps
    if budget:
        budget.spend(20 * rows.nnz)
        numbers = list(map(np.frompyfunc(Decimal, 1, 1), numbers))
        rounding = Decimal(10) ** (20 - DIGITS)
    chance, reward, duration = numbers

    def by_pair(x: np.ndarray) -> Any:
        sums = np.zeros(reward.size, reward.dtype)
        np.add.at(sums, pair, chance * x)
        return sums.reshape(reward.shape)

    def change(x: Any, size: Any) -> Change:
        step = x[target] - x[source]
        doubt = np.where(step == 0, 0, size[target] + size[source])
        return Change(by_pair(step), by_pair(np.abs(step)), by_pair(doubt))

    def cycles(policy: Any) -> tuple[long_run.Cycles, Any]:
        classes = Classes.of(rows[np.arange(n_states) * n_actions + policy])
        if not budget:
            return sparse_cycles(classes), np.isfinite(classes.shares).all()
        budget.spend(12 * rows.nnz)
        return decimal_cycles(classes.moves, classes.roots, budget), np.True_

    return _Problem(reward, duration, mdp.available, rounding, change, cycles)


def _calling_back(plan: Plan, mdp: MDP, duration: Array, max_steps: Array) -> _Result:
    found = _in_full(mdp, duration, max_steps)
    gave_up = found.status != Status.OK
    limit = xp.where(gave_up, max_steps, 0)  # The others of its tile cost nothing.
    return plan.when(gave_up, lambda: tiled(_IN_NUMPY, mdp.reward, mdp, duration, limit), found)


_RESULT = _Result._make(["float S", "float S", "int S", "int", "float", "int", "bool S"])
_IN_NUMPY = Kernel(_in_numpy, _RESULT, in_numpy=True)
_IN_FULL = Kernel(_in_full, _RESULT, takes_lanes=False)
_CALLING_BACK = Kernel(_calling_back, _RESULT, takes_plan=True, takes_lanes=False)
