"""Exact answers by enumeration in fractions, and the degenerate models to ask them of."""

import itertools
from fractions import Fraction

import numpy as np

exact = np.vectorize(Fraction, otypes=[object])


def inverse(matrix):
    """(I − M)⁻¹ if the series converges, which is iff it exists and is non-negative."""
    n = len(matrix)
    rows = np.concatenate([exact(np.eye(n)) - matrix, exact(np.eye(n))], axis=1)
    for k in range(n):
        pivot = next((i for i in range(k, n) if rows[i, k] != 0), None)
        if pivot is None:
            return None
        rows[[k, pivot]] = rows[[pivot, k]]
        rows[k] = rows[k] / rows[k, k]
        for i in set(range(n)) - {k}:
            rows[i] = rows[i] - rows[i, k] * rows[k]
    return rows[:, n:] if (rows[:, n:] >= 0).all() else None


def utility(matrix, reward):
    """State by state, on what that state can reach; None where the series diverges."""
    reach = np.linalg.matrix_power((matrix > 0) + np.eye(len(matrix)), len(matrix)) > 0
    result = []
    for s, seen in enumerate(reach):
        part = inverse(matrix[np.ix_(seen, seen)])
        result.append(None if part is None else (part @ reward[seen])[seen[:s].sum()])
    return result


class Exact:
    def __init__(self, mdp):
        transition, self.reward = (
            exact(np.array(mdp.transition, float)),
            exact(np.array(mdp.reward, float)),
        )
        discount = exact(np.array(mdp.discount, float)).reshape(*self.reward.shape, -1)
        self.available, self.states = np.array(mdp.available), np.arange(mdp.n_states)
        self.kernel = discount * transition
        for s in self.states:
            used = self.available[s]
            if (
                (self.kernel[s, used, s] == 1).all()
                and (transition[s, used, s] == 1).all()
                and not self.reward[s].any()
            ):
                self.kernel[s] = Fraction(0)

    def policies(self):
        return itertools.product(*map(np.flatnonzero, self.available))

    def matrix(self, policy):
        return self.kernel[self.states, list(policy)]

    def utility(self, policy):
        return utility(self.matrix(policy), self.reward[self.states, list(policy)])

    def solve(self):
        """The status's name, the optimal utility, and whether the model is admissible."""
        inverses = {p: inverse(self.matrix(p)) for p in self.policies()}
        found = [
            s @ self.reward[self.states, list(p)] for p, s in inverses.items() if s is not None
        ]
        if not found:
            return "DIVERGENT", None, False
        best = np.max(found, axis=0)
        improvable = ((self.reward + self.kernel @ best > best[:, None]) & self.available).any()
        return (
            ("UNBOUNDED", None, False) if improvable else ("OK", best, len(found) == len(inverses))
        )


def degenerate(seed, count, n_states=4, n_actions=2):
    """Arrays in quarters: full of ties, radii of exactly 1, and reducible and periodic chains."""
    rng, pairs = np.random.default_rng(seed), (count, n_states, n_actions)
    first, second = np.eye(n_states)[rng.integers(n_states, size=(2, *pairs))]
    share = rng.choice([1, 1, 0.5, 0.25], (*pairs, 1))
    discount = rng.choice([0, 0.25, 0.5, 0.5, 0.75, 1, 1, 2], pairs)
    discount[::4] = np.minimum(2 * discount[::4], 1)
    available = rng.random(pairs) < 0.85
    available[..., -1] |= ~available.any(-1)
    return (
        share * first + (1 - share) * second,
        rng.choice([-2.0, -1, 0, 0, 1], pairs),
        discount,
        available,
    )


def as_floats(values):
    return np.array([np.nan if x is None else float(x) for x in values])


def pad_states(arrays, size):
    """The same models with idle states after theirs, which moves them to another kernel."""
    transition, reward, discount, available = arrays
    n, extra = reward.shape[1], size - reward.shape[1]
    rows = ((0, 0), (0, extra), (0, 0))
    transition = np.pad(transition, (*rows, (0, extra)))
    transition[:, n:, :, n:] = np.eye(extra)[:, None]
    return (
        transition,
        np.pad(reward, rows),
        np.pad(discount, rows),
        np.pad(available, rows, constant_values=True),
    )
