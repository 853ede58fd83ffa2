"""Each task as one would write it in JAX for one model, with no status, bound or care for ties."""

import jax
import jax.numpy as jnp

ROUNDS = 100  # Rounding can make plain policy iteration cycle.
STEPS = 60  # Of a finite horizon.


def taken(x, policy):
    """Each state's row under integer actions, or its mean row under probabilities."""
    if policy.ndim == 1:
        return x[jnp.arange(len(policy)), policy]
    return (policy.reshape(policy.shape + (1,) * (x.ndim - 2)) * x).sum(1)


def matrix(transition, discount, policy):
    if policy.ndim == 1:
        return taken(discount, policy)[:, None] * taken(transition, policy)
    return taken(transition, policy * discount)


def evaluate(transition, reward, discount, policy):
    system = jnp.eye(len(policy), dtype=reward.dtype) - matrix(transition, discount, policy)
    return jnp.linalg.solve(system, taken(reward, policy))


def successor(transition, reward, discount, policy):
    identity = jnp.eye(len(policy), dtype=reward.dtype)
    return jnp.linalg.inv(identity - matrix(transition, discount, policy))


def spectral_radius(transition, reward, discount, policy):
    return jnp.abs(jnp.linalg.eigvals(matrix(transition, discount, policy))).max()


def expect(transition, utility):
    """Only float32 on a GPU must ask for full precision, which can slow a CPU."""
    precision = None if jax.default_backend() == "cpu" else "highest"
    return jnp.matmul(transition, utility, precision=precision)


def policy_iteration(transition, reward, discount):
    def improve(state):
        policy, _, _, rounds = state
        utility = evaluate(transition, reward, discount, policy)
        better = (reward + discount * expect(transition, utility)).argmax(1)
        return better, utility, (better != policy).any() & (rounds < ROUNDS), rounds + 1

    first = reward.argmax(1), reward[:, 0], jnp.bool(True), 0
    return jax.lax.while_loop(lambda state: state[2], improve, first)[:2]


def solve(transition, reward, discount, policy):
    return policy_iteration(transition, reward, discount)[1]


def solve_soft(transition, reward, discount, policy):
    def improve(state):
        logits = jax.nn.log_softmax(reward + discount * expect(transition, state[0]))
        utility = evaluate(transition, reward - logits, discount, jnp.exp(logits))
        moved = abs(utility - state[0]).max() > jnp.finfo(utility.dtype).eps ** 0.66
        return utility, moved & (state[2] < ROUNDS), state[2] + 1

    return jax.lax.while_loop(lambda state: state[1], improve, (0 * reward[:, 0], True, 0))[0]


def implicit_soft(transition, reward, discount, policy):
    """With derivatives: the optimal policy is held fixed, and evaluated once more."""
    utility = solve_soft(*jax.lax.stop_gradient((transition, reward, discount)), policy)
    q = jax.lax.stop_gradient(reward + discount * expect(transition, utility))
    logits = jax.nn.log_softmax(q)
    return evaluate(transition, reward - logits, discount, jnp.exp(logits))


def solve_finite(transition, reward, discount, policy):
    def step(utility, _):
        return ((reward + discount * expect(transition, utility)).max(1),) * 2

    return jax.lax.scan(step, 0 * reward[:, 0], length=STEPS, reverse=True)[1]


def evaluate_finite(transition, reward, discount, policy):
    moves, paid = matrix(transition, discount, policy), taken(reward, policy)

    def step(utility, _):
        return (paid + expect(moves, utility),) * 2

    return jax.lax.scan(step, 0 * paid, length=STEPS, reverse=True)[1]


def certify(transition, reward, discount, policy):
    horizon = policy_iteration(transition, jnp.ones_like(reward), discount)[1]
    return jnp.where((horizon > 0).all(), horizon, jnp.nan)


def optimizing_mdp(transition, reward, discount, policy):
    return reward + (discount - 0.9) * expect(
        transition, solve(transition, reward, discount, policy)
    )


def gradient(transition, reward, discount, policy):
    """By one adjoint solve. `jax.grad` would make two independent ones, which can deadlock."""
    best, utility = policy_iteration(transition, reward, discount)
    system = jnp.eye(len(best), dtype=reward.dtype) - matrix(transition, discount, best)
    visits = jnp.linalg.solve(system.T, jnp.ones_like(utility))
    taken = jax.nn.one_hot(best, reward.shape[1], dtype=reward.dtype)
    return taken * visits[:, None] * expect(transition, utility)
