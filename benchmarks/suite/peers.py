"""Other libraries, on a constant γ. Converting a model to their form is not timed."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.suite.textbook import ROUNDS

GAMMA = 0.9
_LOOPED = 256  # QuantEcon takes one model at a time, so a sample gives its time for each.


def quantecon(task, transition, reward, policy):
    from quantecon.markov import DiscreteDP

    transition, reward, policy = (np.array(x[:_LOOPED]) for x in (transition, reward, policy))
    models = [DiscreteDP(r, t, GAMMA) for r, t in zip(reward, transition, strict=True)]
    if task == "evaluate":
        return lambda: np.array([m.evaluate_policy(p) for m, p in zip(models, policy, strict=True)])
    return lambda: np.array([m.solve("policy_iteration").v for m in models])


def jaxdp(task, transition, reward, policy):
    import jaxdp

    by_action = transition.transpose(0, 2, 3, 1)
    nowhere = jnp.zeros_like(reward[..., 0])
    models = jaxdp.MDP(
        transition=by_action,
        reward=jnp.broadcast_to(reward.transpose(0, 2, 1)[..., None], by_action.shape),
        initial=nowhere.at[:, 0].set(1),
        terminal=nowhere,
    )
    actions = policy if task == "evaluate" else reward.argmax(-1)
    first = jax.nn.one_hot(actions, reward.shape[-1], dtype=reward.dtype, axis=1)
    planner = jaxdp.PolicyIteration(gamma=GAMMA)

    def solve(mdp, policy):
        def improve(state):
            new = planner.update(mdp, state[0])
            changed = (new.policy != state[0].policy).any() & (state[2] < ROUNDS)
            return new, changed, state[2] + 1

        start = planner.init(mdp, policy), jnp.bool(True), 0
        return jax.lax.while_loop(lambda state: state[1], improve, start)[0].v_val

    def evaluate(mdp, policy):
        return jaxdp.policy_eval.v(mdp, policy, GAMMA)

    run = jax.jit(jax.vmap(evaluate if task == "evaluate" else solve))
    return lambda: run(models, first)


PEERS = {"quantecon": quantecon, "jaxdp": jaxdp}
