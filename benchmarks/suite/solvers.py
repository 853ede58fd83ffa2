"""The contenders for each solver, on one batch of unrelated models."""

import functools
import importlib.util

import chex
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxgamma as jg
from benchmarks.suite import batched_numpy, textbook
from benchmarks.suite.peers import GAMMA, PEERS

_SAMPLE = 1024  # Instances that NumPy checks. There are more than a batch has chunks.


def _gradient(mdp, policy):
    def total(discount):
        leaves, tree = jax.tree.flatten(mdp)
        edited = tree.unflatten(discount if x is mdp.discount else x for x in leaves)
        return jg.solve(edited).utility.sum()

    return jax.grad(total)(mdp.discount)


# `solve` hands back its whole solution, so that the status and the error bound are paid for.
OURS = {
    "solve": lambda mdp, policy: jg.solve(mdp),
    "evaluate": jg.evaluate,
    "successor": jg.successor,
    "optimizing_mdp": lambda mdp, policy: jg.optimizing_mdp(mdp, 0.9).reward,
    "certify": lambda mdp, policy: jg.certify(mdp).weights,
    "spectral_radius": jg.spectral_radius,
    "gradient": jax.jit(_gradient),
}
WITH_PEERS = "solve", "evaluate"


def batch_size(row):
    """Enough to fill the devices. An eigenvalue problem costs as much as many solves."""
    count = int(np.clip(2**24 // (row.states**2 * row.actions), 32, 2**16))
    if row.task == "spectral_radius":  # The textbook's `eigvals` runs on the host.
        count //= 8
    elif jax.default_backend() != "cpu":
        count *= 16
    return max(count // jax.device_count(), 1) * jax.device_count()


def _sample(count):
    """Evenly spread, with the first and the last."""
    return np.linspace(0, count - 1, min(count, _SAMPLE)).round().astype(int)


def _plain_jax(one, row, arrays):
    """Both ways to write it: one `vmap`, and pieces that fit in cache on every device."""

    def in_pieces(*arrays):
        """On two CPU devices at once, batches large enough for LAPACK to split can deadlock."""
        piece = 2**16 // row.states**3 // (16 if row.task == "spectral_radius" else 1)
        return jax.lax.map(lambda x: one(*x), arrays, batch_size=piece if piece > 1 else None)

    share = in_pieces if jax.default_backend() == "cpu" else jax.vmap(one)
    return {
        "plain JAX, vmap": functools.partial(jax.jit(jax.vmap(one)), *arrays),
        "plain JAX, shard_map": _on_all_devices(share, arrays),
    }


def _on_all_devices(f, arrays):
    mesh, split = Mesh(jax.devices(), ("devices",)), PartitionSpec("devices")
    on_all = jax.shard_map(f, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
    return functools.partial(jax.jit(on_all), *jax.device_put(arrays, NamedSharding(mesh, split)))


def _row_sums(transition):
    """As a product, which reads memory faster than XLA's sums do."""
    flat = transition.reshape(len(transition), -1)
    return flat @ np.ones(flat.shape[1], flat.dtype)


def contenders(row, full):
    """Calls by name. The family "constant" is dense with one γ, which the peers need."""
    count, keys = batch_size(row), jax.random.split(jax.random.key(0))
    options = {"discount": GAMMA} if row.family == "constant" else {"family": row.family}
    mdp = jg.random_mdp(keys[0], row.states, row.actions, batch=count, dtype=row.dtype, **options)
    policy = jg.random_policy(keys[1], mdp, stochastic=row.family != "constant")
    arrays = mdp.transition, mdp.reward, mdp.discount, policy
    on_host = [np.asarray(x)[_sample(count)] for x in arrays]
    calls = _plain_jax(getattr(textbook, row.task), row, arrays)
    calls["numpy"] = lambda: getattr(batched_numpy, row.task)(*on_host)
    calls["jaxgamma"] = functools.partial(OURS[row.task], mdp, policy)
    if row.task == "evaluate":  # No solver can be faster than this.
        calls["reading T"] = _on_all_devices(_row_sums, arrays[:1])
    if full:
        calls["jaxgamma, jit"] = functools.partial(jax.jit(OURS[row.task]), mdp, policy)
        calls["jaxgamma, parallel"] = functools.partial(jg.parallel(OURS[row.task]), mdp, policy)
    if row.family == "constant":
        chex.disable_asserts()  # jaxdp checks values, which under jit would cost it a callback.
        for name in filter(importlib.util.find_spec, PEERS):
            calls[name] = PEERS[name](row.task, mdp.transition, mdp.reward, policy)
    return calls


def require_agreement(row, answers):
    """Each answer is that of NumPy on the CPU, to rounding. Returns how many models each did."""
    answers = {name: np.asarray(getattr(x, "utility", x)) for name, x in answers.items()}
    expected, sample = answers["numpy"].reshape(len(answers["numpy"]), -1), _sample(batch_size(row))
    tolerance = np.finfo(row.dtype).eps ** 0.4 * np.abs(expected).max(1)
    for name in answers.keys() - {"numpy", "reading T"}:
        done = sample < len(answers[name])  # A slow peer does only the first models.
        errors = np.abs(answers[name][sample[done]].reshape(done.sum(), -1) - expected[done]).max(1)
        wrong = np.mean(~(errors <= tolerance[done]))
        # A gradient jumps where two policies tie, and in float32 a few do.
        if wrong > (0.01 if (row.task, row.dtype) == ("gradient", "float32") else 0):
            raise AssertionError(f"{name} differs from NumPy on {wrong:.2%} of models.")
    return {name: len(answer) for name, answer in answers.items()}
