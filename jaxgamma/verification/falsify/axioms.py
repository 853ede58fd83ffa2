"""Audits a utility function against Axioms 5 to 7."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.model.arrays import require_count
from jaxgamma.model.display import model_rows
from jaxgamma.model.dynamics import in_full, require_rows
from jaxgamma.model.labels import labels
from jaxgamma.model.mdp import MDP
from jaxgamma.solvers.discounted.admissibility import certify
from jaxgamma.text import printable, text_table

STEPS = 3


class Plan(NamedTuple):
    """A non-stationary policy, as probabilities. With a starting state, it is a prospect."""

    policy: np.ndarray
    """`[S,A]`, followed for ever after the prefix."""
    prefix: np.ndarray
    """`[H,S,A]`, followed first."""

    def after(self, first: np.ndarray) -> "Plan":
        """One step of the policy `first`, and then this plan."""
        return Plan(self.policy, np.concatenate([first[None], self.prefix]))


def for_a_while(first: np.ndarray, steps: int, then: np.ndarray) -> Plan:
    return Plan(then, np.repeat(first[None], steps, 0))


def random_policy(rng: np.random.Generator, available: np.ndarray, certain: bool) -> np.ndarray:
    weights = rng.exponential(size=available.shape) * available
    if certain:
        return np.eye(available.shape[1])[weights.argmax(1)]
    return weights / weights.sum(1, keepdims=True)


def random_plan(rng: np.random.Generator, available: np.ndarray, number: int) -> Plan:
    """Of every four, three are deterministic. Of every three, one is stationary."""
    steps = [random_policy(rng, available, number % 4 > 0) for _ in range(1 + STEPS)]
    return Plan(steps[0], np.stack(steps[1:] if number % 3 else steps[:1] * STEPS))


def elsewhere(transition: np.ndarray, start: int, plan: Plan, other: Plan) -> Plan:
    """`plan` wherever it can be when it starts from that state, and `other` everywhere else."""

    def onward(here: np.ndarray, policy: np.ndarray) -> np.ndarray:
        return np.einsum("sa,sat->t", policy[here], transition[here]) > 0

    here, prefix = np.arange(len(transition)) == start, []
    for own, foreign in zip(plan.prefix, other.prefix, strict=True):
        prefix.append(np.where(here[:, None], own, foreign))
        here = onward(here, own)
    while ((further := here | onward(here, plan.policy)) != here).any():
        here = further
    return Plan(np.where(here[:, None], plan.policy, other.policy), np.stack(prefix))


_APART = 30  # Scores that differ by this many tolerances give a slope worth having.
_FREE_DISCOUNT = 0.5
_DELAY = 64

_Comparison = tuple[list[int], tuple[float, ...], str]  # Plans, their weights, and the scores.


class Witness(NamedTuple):
    """Prospects from one state that break an axiom."""

    axiom: int
    state: int
    plans: tuple[Plan, ...]
    """Each is a `(policy, prefix)` to give to the scoring function."""
    explanation: str
    weights: tuple[float, ...] = (1, -1)
    """Of the plans: one lottery over them, minus the lottery that it is compared with."""
    action: int | None = None
    """For Axiom 6, the action before and after which the lotteries are ranked differently."""


@dataclasses.dataclass(frozen=True, repr=False)
class Audit:
    """The outcome of `audit`: a model that gives the same scores, or a witness that none does.

    >>> cliff = jg.examples.cliff()
    >>> found = jg.audit(cliff, lambda policy, prefix: prefix[0, :, 0])  # Staying now is all.
    >>> print(found.ok, found.witness.axiom)
    False 6
    """

    mdp: MDP | None
    """A model with the R and Γ of Theorem 3, or None if an axiom fails."""
    identified: np.ndarray | None
    """`[S,A]`. It is False where no plan changes what follows the action. Γ is then set to ½."""
    witness: Witness | None
    """It has the `axiom`, the `state`, the `plans`, their `weights` and an `explanation`."""

    @property
    def ok(self) -> bool:
        return self.witness is None

    def __repr__(self) -> str:
        if self.witness is not None:
            return printable(f"Axiom {self.witness.axiom} fails. {self.witness.explanation}")
        assert self.mdp is not None
        assert self.identified is not None
        marks = np.where(self.identified, "yes", "no")[np.asarray(self.mdp.available)]
        marks = np.append("identified", marks)
        rows = [(*row, mark) for row, mark in zip(model_rows(self.mdp), marks, strict=True)]
        return f"Axioms 5 to 7 held on every sampled prospect.\n{text_table(rows, left=3)}"


def audit(
    environment: Any,
    score: Callable[[np.ndarray, np.ndarray], Any],
    *,
    samples: int = 48,
    tolerance: float | None = None,
    seed: int = 0,
) -> Audit:
    """Test whether a utility function satisfies Axioms 5 to 7 of the paper.

    By Theorem 3, a function that does has the form U(s, aΠ) = R(s,a) + Γ(s,a)·E U(s', Π), and the
    result then holds that R and Γ. Otherwise its `witness` shows which axiom fails. The axioms are
    tried on sampled prospects, and a lottery over prospects is worth its expected score.

    A score that is not S finite numbers raises a `ValueError`.

    Args:
        environment: Transitions `[S,A,S]`, or an MDP whose rewards and discounts are ignored.
        score: Any function `score(policy, prefix)` that gives the utility `[S]`, from each state,
            of following the probabilities `prefix` `[H,S,A]` and then `policy` `[S,A]` for ever.
            It gets NumPy arrays, and is not compiled.
        samples: The number of plans to try. At least S plans are always tried.
        tolerance: Scores within this share of the largest count as equal. By default eps^0.6 of
            their dtype, which is 4e-10 in float64.
        seed: A whole number, 0 or more.

    >>> cliff = jg.examples.cliff()
    >>> found = jg.audit(cliff, lambda policy, prefix: jg.evaluate(cliff, policy, prefix=prefix))
    >>> print(found.ok, found.mdp.discount[2].round(6))
    True [0.5 0.9]
    """
    if not isinstance(environment, MDP):
        environment = MDP(environment, 0.0, _FREE_DISCOUNT)
    require_rows(environment, "audit")
    if environment.batch_shape:
        raise InputError(f"audit takes one environment, not a batch {environment.batch_shape}.")
    if tolerance is not None and not 0 < tolerance < 1 / _APART:
        raise InputError(f"tolerance must be above 0 and below 1/{_APART}, not {tolerance}.")
    rng = np.random.default_rng(require_count("seed", seed, 0))
    count = max(require_count("samples", samples, 4), environment.n_states)
    auditor = _Auditor(in_full(environment), score, rng, count, tolerance)
    checked = auditor.confirms
    witness = checked(auditor.irrelevance()) or auditor.consistency() or checked(auditor.mixing())
    if witness is None:
        mdp = auditor.representation()
        if (witness := checked(auditor.continuity(mdp))) is None:
            return Audit(mdp, auditor.identified, None)
    return Audit(None, None, witness)


class _Auditor:
    def __init__(
        self,
        environment: MDP,
        score: Callable[[np.ndarray, np.ndarray], Any],
        rng: np.random.Generator,
        count: int,
        tolerance: float | None,
    ) -> None:
        self.environment, self.function, self.rng = environment, score, rng
        self.transition = np.asarray(environment.transition, float)
        self.available = np.asarray(environment.available)
        self.states = labels(environment.states, environment.n_states)
        self.actions = labels(environment.actions, environment.n_actions)
        self.eps = float(np.finfo(environment.reward.dtype).eps)
        self.plans = [random_plan(rng, self.available, i) for i in range(count)]
        self.scores = np.stack([self.score(plan) for plan in self.plans])
        # For each plan, state and action: the utility of acting first, and of what follows.
        firsts = map(self.doing, range(environment.n_actions))
        scores = [[self.score(plan.after(first)) for plan in self.plans] for first in firsts]
        self.before = np.stack([np.stack(x) for x in scores], axis=-1)
        self.after = np.einsum("sat,nt->nsa", self.transition, self.scores)
        self.share = tolerance or self.eps**0.6
        self.blur = self.share * max(abs(self.before).max(), abs(self.scores).max())
        self.identified = self.available & (np.ptp(self.after, axis=0) > _APART * self.blur)

    def score(self, plan: Plan) -> np.ndarray:
        scores = np.asarray(self.function(plan.policy.copy(), plan.prefix.copy()))
        if scores.shape != (len(self.states),):
            raise InputError(f"score must return {len(self.states)} numbers, not {scores.shape}.")
        if scores.dtype.kind == "f":
            self.eps = max(self.eps, float(np.finfo(scores.dtype).eps))
        if not np.isfinite(scores).all():
            state = np.argmin(np.isfinite(scores))
            raise InputError(
                f"score is {scores[state]} in state {self.states[state]}, for the policy "
                f"{plan.policy.tolist()}. A utility must exist for every prospect."
            )
        return scores.astype(float)

    def doing(self, action: int) -> np.ndarray:
        """The policy that takes that action, wherever it is available."""
        chosen = np.where(self.available[:, action], action, self.available.argmax(1))
        return np.eye(len(self.actions))[chosen]

    def irrelevance(self) -> Witness | None:
        """Axiom 5: two plans that give one process from a state have one score there."""
        for i, plan in enumerate(self.plans):
            state = int(self.rng.integers(len(self.states))) if i >= len(self.states) else i
            other = random_plan(self.rng, self.available, 1)
            longer = Plan(plan.policy, np.concatenate([plan.prefix, plan.policy[None]]))
            for twin in elsewhere(self.transition, state, plan, other), longer:
                scores = self.scores[i, state], self.score(twin)[state]
                if abs(scores[0] - scores[1]) > self.blur:
                    text = "two plans behave alike, but score {:.10g} and {:.10g}.".format(*scores)
                    explanation = f"From state {self.states[state]}, {text}"
                    return Witness(5, state, (plan, twin), explanation)
        return None

    def consistency(self) -> Witness | None:
        """Axiom 6: plans are ranked before an action as they are after it."""
        pairs = [(int(s), int(a)) for s, a in np.argwhere(self.available)]
        # A witness with no lottery is easier to read, so those are sought first.
        for test in self._reversal, self._indifference, self._bend:
            for s, a in pairs:
                if found := test(s, a):
                    chosen, weights, text = found
                    place = f"In state {self.states[s]}, before action {self.actions[a]}"
                    plans = tuple(self.plans[i] for i in chosen)
                    witness = Witness(6, s, plans, f"{place}, {text}", weights, a)
                    if self._changes_order(witness, a):
                        return witness
        return None

    def _changes_order(self, witness: Witness, action: int) -> bool:
        """Whether its lotteries, scored afresh, are ranked differently on each side of it."""
        s, weights = witness.state, np.array(witness.weights)
        now = weights @ [self.score(x.after(self.doing(action)))[s] for x in witness.plans]
        later = weights @ [self.score(x) for x in witness.plans] @ self.transition[s, action]
        return bool(now * later <= 0 and max(abs(now), abs(later)) > self.blur)

    def confirms(self, witness: Witness | None) -> Witness | None:
        """A witness against Axiom 5 or 7, if its lotteries still differ when scored afresh."""
        if witness is None:
            return None
        scores = [self.score(plan)[witness.state] for plan in witness.plans]
        return witness if abs(np.dot(witness.weights, scores)) > self.blur else None

    def _reversal(self, s: int, a: int) -> _Comparison | None:
        """Two plans are ranked one way before the action, and the other way after it."""
        before, after = self.before[:, s, a], self.after[:, s, a]
        strength = np.minimum(before - before[:, None], after[:, None] - after)
        return self._strongest(s, a, strength) if strength.max() > self.blur else None

    def _indifference(self, s: int, a: int) -> _Comparison | None:
        """Every plan ties on one side of the action, but not on the other.

        A tie of only some plans proves nothing, because a small or a large Γ would explain it.
        """
        before, after = self.before[:, s, a], self.after[:, s, a]
        now, later = before[:, None] - before, after[:, None] - after
        if not now.any() and self.identified[s, a]:
            return self._strongest(s, a, later)
        size = (abs(self.scores) @ self.transition[s, a]).max()
        strength = np.where(later <= 0, now, 0)
        flat = later.max() <= _APART * max(self.share * size, self.eps * abs(self.scores).max())
        is_violated = flat and strength.max() > _APART**2 * self.blur
        return self._strongest(s, a, strength) if is_violated else None

    def _strongest(self, s: int, a: int, strength: np.ndarray) -> _Comparison:
        i, j = map(int, np.unravel_index(strength.argmax(), strength.shape))
        before, after = self.before[:, s, a], self.after[:, s, a]
        text = (
            f"two plans for what follows score {before[i]:.10g} and {before[j]:.10g}. "
            f"After it, they are expected to score {after[i]:.10g} and {after[j]:.10g}."
        )
        return [i, j], (1, -1), text

    def _bend(self, s: int, a: int) -> _Comparison | None:
        """Off the line through the two extremes, a plan and a lottery over them change places."""
        before, after = self.before[:, s, a], self.after[:, s, a]
        low, high = int(after.argmin()), int(after.argmax())
        rise, run = before[high] - before[low], after[high] - after[low]
        if run <= _APART * self.blur or rise <= 0:
            return None
        chances = np.stack([(before - before[low]) / rise, (after - after[low]) / run])
        i = int(abs(chances[0] - chances[1]).argmax())
        if abs(chances[0, i] - chances[1, i]) <= 4 * self.blur * (1 / rise + 1 / run):
            return None
        chance = float(np.clip(chances[:, i], 0, 1).mean())
        text = (
            f"the first plan scores {before[i]:.10g}, and a lottery of {chance:.10g} on the "
            f"second and the rest on the third scores {before[low] + chance * rise:.10g}. "
            f"After it, they are expected to score {after[i]:.10g} and "
            f"{after[low] + chance * run:.10g}."
        )
        return [i, high, low], (1, -chance, chance - 1), text

    def mixing(self) -> Witness | None:
        """Axiom 5 again: a random first action is the same process as a lottery over actions."""
        for plan, before in zip(self.plans, self.before, strict=True):
            first = random_policy(self.rng, self.available, certain=False)
            scores, lottery = self.score(plan.after(first)), (first * before).sum(1)
            s = int(abs(scores - lottery).argmax())
            if abs(scores[s] - lottery[s]) > 2 * self.blur:
                pure = (plan.after(self.doing(a)) for a in range(len(self.actions)))
                text = (
                    f"From state {self.states[s]}, a plan whose first action is random scores "
                    f"{scores[s]:.10g}, but the same lottery over the others {lottery[s]:.10g}."
                )
                return Witness(5, s, (plan.after(first), *pure), text, (1, *(-first[s]).tolist()))
        return None

    def representation(self) -> MDP:
        """The line of least squares for each state and action."""
        x, y = self.after - self.after.mean(0), self.before - self.before.mean(0)
        slope = (x * y).sum(0) / np.where(self.identified, (x * x).sum(0), 1)
        discount = np.where(self.identified, np.maximum(slope, 0), _FREE_DISCOUNT)
        reward = self.before.mean(0) - discount * self.after.mean(0)
        dtype = self.environment.reward.dtype
        reward, discount = reward.astype(dtype), discount.astype(dtype)
        return self.environment.replace(reward=reward, discount=discount)

    def continuity(self, mdp: MDP) -> Witness | None:
        """Axiom 7: by Theorem 3, what a change after n steps is worth now is Mⁿ times its worth."""
        # A radius of 1 must not escape by the error of its slopes, which the residuals show.
        discount = np.asarray(mdp.discount, float)
        residual = abs(self.before - np.asarray(mdp.reward) - discount * self.after).max(0)
        noise = 4 * (residual + self.eps * abs(self.before).max(0))
        error = noise / np.where(self.identified, np.ptp(self.after, axis=0), 1)
        highest = np.where(self.identified, discount + error, 0)
        raised = mdp.replace(discount=highest.astype(mdp.discount.dtype))
        certificate = jax.device_get(certify(raised))
        if certificate.admissible:
            return None
        lasting = np.eye(len(self.actions))[certificate.policy]
        for_ever = for_a_while(lasting, STEPS, lasting)
        limit = self.score(for_ever)
        late = [for_a_while(lasting, _DELAY, plan.policy) for plan in self.plans]
        gaps = np.abs([self.score(plan) - limit for plan in late])
        i, s = map(int, np.unravel_index(gaps.argmax(), gaps.shape))
        text = (
            f"From state {self.states[s]}, a policy scores {limit[s]:.10g}. Leaving it after "
            f"{_DELAY} steps changes that by {gaps[i, s]:.10g}, and as its discounts do not "
            "shrink in the long run, no delay makes the change fade."
        )
        return Witness(7, s, (for_ever, late[i]), text)
