"""Each task in NumPy, for a batch. Policy iteration drops the models that have finished."""

import numpy as np

from benchmarks.suite.textbook import ROUNDS


def rows(x, policy):
    if policy.ndim == 3:
        return np.einsum("nsa,nsa...->ns...", policy, x)
    return x[np.arange(len(policy))[:, None], np.arange(policy.shape[1]), policy]


def matrix(transition, discount, policy):
    if policy.ndim == 3:
        return rows(transition, policy * discount)
    return rows(discount, policy)[..., None] * rows(transition, policy)


def system(transition, discount, policy):
    return np.eye(policy.shape[1], dtype=discount.dtype) - matrix(transition, discount, policy)


def expect(transition, utility):
    flat = transition.reshape(len(utility), -1, utility.shape[1])
    return (flat @ utility[..., None]).reshape(transition.shape[:-1])


def evaluate(transition, reward, discount, policy):
    paid = rows(reward, policy)[..., None]
    return np.linalg.solve(system(transition, discount, policy), paid)[..., 0]


def successor(transition, reward, discount, policy):
    return np.linalg.inv(system(transition, discount, policy))


def spectral_radius(transition, reward, discount, policy):
    return np.abs(np.linalg.eigvals(matrix(transition, discount, policy))).max(-1)


def policy_iteration(transition, reward, discount):
    policy, utility = reward.argmax(-1), np.empty_like(reward[..., 0])
    running = np.arange(len(policy))
    for _ in range(ROUNDS):
        utility[running] = found = evaluate(transition, reward, discount, policy[running])
        better = (reward + discount * expect(transition, found)).argmax(-1)
        changed = (better != policy[running]).any(-1)
        policy[running] = better
        if not changed.any():
            break
        if changed.mean() < 0.5:  # Copying the models pays only once most have finished.
            running, transition, reward, discount = (
                x[changed] for x in (running, transition, reward, discount)
            )
    return policy, utility


def solve(transition, reward, discount, policy):
    return policy_iteration(transition, reward, discount)[1]


def certify(transition, reward, discount, policy):
    horizon = policy_iteration(transition, np.ones_like(reward), discount)[1]
    return np.where((horizon > 0).all(-1, keepdims=True), horizon, np.nan)


def optimizing_mdp(transition, reward, discount, policy):
    return reward + (discount - 0.9) * expect(
        transition, solve(transition, reward, discount, policy)
    )


def gradient(transition, reward, discount, policy):
    best, utility = policy_iteration(transition, reward, discount)
    adjoint = system(transition, discount, best).swapaxes(1, 2)
    visits = np.linalg.solve(adjoint, np.ones_like(utility)[..., None])
    taken = np.arange(reward.shape[-1]) == best[..., None]
    return taken * visits * expect(transition, utility)
