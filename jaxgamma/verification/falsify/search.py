"""The search for a small counterexample."""

import contextlib
import functools
import itertools
import sys
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.model.arrays import require_count
from jaxgamma.model.mdp import MDP, unchecked
from jaxgamma.runtime.machine import require_memory
from jaxgamma.runtime.random_numbers import repeatable
from jaxgamma.text import counted
from jaxgamma.verification.claims.check import Claim, Inputs, Verdict
from jaxgamma.verification.claims.check import judge as verdict_of
from jaxgamma.verification.falsify.climb import choose_starts, climb
from jaxgamma.verification.falsify.counterexample import Counterexample
from jaxgamma.verification.falsify.judge import FAINT, WIDTH, Judge, Margin, coordinates, judging
from jaxgamma.verification.falsify.simplify import horizon, simplify
from jaxgamma.verification.falsify.trials import (
    SAMPLES,
    Size,
    Trial,
    draw_trials,
    lower_for_few_calls,
    pick,
)
from jaxgamma.verification.run.plan import population_name, require_seed
from jaxgamma.verification.run.population import Sampler

_TRIED = 4  # The most candidates of one kind at one size that are checked again on their own.
_MOST_NUDGED = 128
_ROUNDING = 64 * np.finfo(float).eps


class Prepared(NamedTuple):
    trials: Trial
    program: Future[Any]
    no_slope: Exception | None
    """Why the claim has no gradient, if it has none."""


def falsify(
    claim: Claim,
    *,
    models: Sampler | str | None = None,
    inputs: Inputs | None = None,
    max_states: int = 6,
    max_actions: int = 3,
    seed: int = 0,
    progress: bool = True,
) -> Counterexample | None:
    """Search for a small model on which `claim` fails. The result is None if none is found.

    The search runs in float64. It tries the fewest states first, and then the fewest actions, with
    at least 10,240 samples at each size. If no sample fails, it increases the claim's error by
    gradient ascent. It rounds what it finds to simple numbers. Each size compiles for a second or
    two.

    It warns if the claim never applied, if the claim has no gradient, or if the failure is so small
    that it may be rounding.

    Args:
        claim: A function `claim(model, key) -> Check`, as for `verify`.
        models: By default, the search uses admissible models of both built-in populations.
            `"default"` or `"hard"` chooses one of them. You may also give a function
            `models(key, n_states, n_actions)` that returns an MDP or any pytree. The search then
            never changes its samples.
        inputs: A function `inputs(key, model)` that draws a pytree of unconstrained real arrays.
            The claim is then `claim(model, inputs)`. The search optimises and rounds the inputs.
        max_states: The largest number of states to try.
        max_actions: The largest number of actions to try.
        seed: A whole number, 0 or more.
        progress: Whether to name each size on standard error as it is searched.

    >>> found = jg.falsify(lambda model, key: jg.Check(model.discount.max(), 1), max_actions=1)
    >>> print(found.model.n_states, jg.certify(found.model).admissible)
    2 True
    """
    if not callable(claim) or not (inputs is None or callable(inputs)):
        raise InputError("claim must be a function, and so must inputs if it is given.")
    if not callable(models):
        population_name(models)
    states = require_count("max_states", max_states)
    actions = require_count("max_actions", max_actions)
    draw = functools.partial(draw_trials, models=models, inputs=inputs, seed=require_seed(seed))
    needed = 200 * SAMPLES * states**2 * actions
    require_memory(f"Samples of {states} states and {actions} actions", needed)
    sizes = list(itertools.product(range(1, states + 1), range(1, actions + 1)))
    search = _Search(claim, trust_hard=models == "hard")
    with jax.enable_x64(True), contextlib.closing(prepare_each(claim, draw, sizes)) as each:
        for number, (size, prepared) in enumerate(each, 1):
            if progress:
                shape = f"{counted(size[0], 'state')}, {counted(size[1], 'action')}"
                print(f"falsify: {shape} (size {number} of {len(sizes)})", file=sys.stderr)
            if found := search.at_size(size, prepared):
                break
    if len(search.errors) == len(sizes):
        raise search.errors[states, actions]
    for doubt in search.doubts(found):
        warnings.warn(doubt, stacklevel=2)
    return found or search.faint


class _Search:
    def __init__(self, claim: Claim, trust_hard: bool) -> None:
        self.claim, self.trust_hard = claim, trust_hard
        self.errors: dict[Size, Exception] = {}
        self.no_slope: Exception | None = None
        self.faint: Counterexample | None = None
        self.compared = False

    def at_size(self, size: Size, prepared: Prepared | Exception) -> Counterexample | None:
        if isinstance(prepared, Exception):
            self.errors[size] = prepared  # A claim about two states cannot be put to one.
            return None
        judge = Judge(prepared.program.result())
        for trial, is_faint in self._candidates(judge, prepared.trials, prepared.no_slope):
            if is_faint and self.faint is not None:
                continue
            for version in (trial,) if is_faint else (simplify(judge, trial), trial):
                if found := self._confirmed(version):
                    if not is_faint:
                        return found
                    self.faint = found
        return None

    def _candidates(
        self, judge: Judge, trials: Trial, no_slope: Exception | None
    ) -> Iterator[tuple[Trial, bool]]:
        """Trials that seem to break the claim, the most convincing first, and whether faintly."""
        margin = judge(trials)
        self.compared |= bool((margin.excess != -np.inf).any())
        is_hard = ~trials.at_point & (trials.point is not None)
        failing = np.flatnonzero(margin.violated)
        failing = failing[np.argsort(-margin.excess[failing])]  # NaN comes last.
        plain, hard = failing[~is_hard[failing]], failing[is_hard[failing]]
        for i in plain[~(margin.excess[plain] < FAINT)][:_TRIED]:
            yield pick(trials, i), False

        for i in itertools.islice(_convincing(judge, trials, margin, hard), _TRIED):
            yield pick(trials, i), margin.excess[i] < FAINT
        # An unavailable action gives NaN, which a claim written for the default models never met.
        for i in hard[~np.isfinite(margin.excess[hard]) & self.trust_hard][:_TRIED]:
            yield pick(trials, i), False

        for top in self._climbed(judge, trials, margin, no_slope):
            yield top, False
        for i in plain[margin.excess[plain] < FAINT][:_TRIED]:
            yield pick(trials, i), True

    def _climbed(
        self, judge: Judge, trials: Trial, margin: Margin, no_slope: Exception | None
    ) -> Iterator[Trial]:
        """Where climbing the claim's error has broken it."""
        movable = trials.at_point if trials.at_point.any() else trials.inputs is not None
        starts = np.flatnonzero((margin.excess > -np.inf) & movable)
        if len(starts) and no_slope:
            self.no_slope = no_slope
        elif len(starts) and coordinates(trials):
            tops = climb(judge, pick(trials, choose_starts(margin, starts)))
            excess = judge.firm_excess(tops)
            for i in np.argsort(-excess)[: min(_TRIED, (excess > FAINT).sum())]:
                yield pick(tops, i)

    def _confirmed(self, trial: Trial) -> Counterexample | None:
        """The claim is run again on this trial alone, as the user would run it."""
        model, inputs = jax.device_put((trial.model, trial.inputs))
        if trial.point is not None:
            model = MDP(model.transition, model.reward, model.discount, model.available)
        key = repeatable(trial.key_data)
        check = self.claim(model, key if inputs is None else inputs)
        violated = verdict_of("claim", check)[0] == Verdict.VIOLATED
        return Counterexample(model, key, check, inputs) if violated else None

    def doubts(self, found: Counterexample | None) -> Iterator[str]:
        if self.no_slope:
            yield f"The claim has no gradient, so it is only sampled. {self.no_slope}"
        if self.errors:
            sizes = ", ".join(f"{s}×{a}" for s, a in self.errors)
            cause = next(iter(self.errors.values()))
            yield f"These sizes (states × actions) were left out: {sizes}. The error was {cause!r}"
        if found is None and self.faint is not None:
            yield (
                f"The claim failed only by less than {FAINT:g}, which may be rounding. "
                "If so, give it a tolerance."
            )
        elif not self.compared:
            yield "The claim was skipped or undecided on every model."


def _convincing(judge: Judge, trials: Trial, margin: Margin, failing: np.ndarray) -> Iterator[int]:
    """Those of the failing hard trials whose error is more than their conditioning can explain.

    A solver passes over gains within rounding, and the horizon multiplies them twice. That concerns
    a claim only if its error depends on the rewards.
    """
    if not len(failing):
        return
    nudged = failing[np.unique(np.linspace(0, len(failing) - 1, _MOST_NUDGED).astype(int))]
    for i in nudged[judge.firm_excess(pick(trials, nudged)) > 0]:
        one, longest = pick(trials, [i]), horizon(pick(trials, i))
        doubled = one._replace(model=unchecked(one.model, reward=2 * one.model.reward))
        of_rewards = judge(doubled).excess[0] != margin.excess[i]
        size = max(1, longest * np.abs(one.model.reward).max()) if of_rewards else 1
        if margin.excess[i] + margin.scale[i] > _ROUNDING * longest * size:
            yield i


def prepare_each(
    claim: Claim, draw: Callable[[Size], Trial], sizes: Iterable[Size]
) -> Generator[tuple[Size, Prepared | Exception], None, None]:
    """An exception stands for a size that the claim cannot be put to."""
    ready: list[tuple[Size, Prepared | Exception]] = []
    with ThreadPoolExecutor(1) as pool:
        for size in sizes:
            try:
                ready.append((size, _prepare(claim, draw(size), pool)))
            except (ValueError, TypeError, IndexError) as error:
                ready.append((size, error))
            if len(ready) > 1:
                yield ready.pop(0)
        yield from ready


def _prepare(claim: Claim, trials: Trial, pool: ThreadPoolExecutor) -> Prepared:
    args, no_slope = (pick(trials, np.arange(WIDTH)), np.zeros(WIDTH, bool), np.False_), None
    try:
        lowered = lower_for_few_calls(judging(claim, bool(coordinates(trials))), *args)
    except (ValueError, TypeError, NotImplementedError) as error:
        lowered, no_slope = lower_for_few_calls(judging(claim, False), *args), error
    return Prepared(trials, pool.submit(lowered.compile), no_slope)
