"""Money earlier or later (Ericson, White, Laibson and Cohen, 2015): one γ, or one Γ a step?

python -m benchmarks.earlier_or_later CHOICES.csv

The state is the delay so far, and the one action waits. An amount X after delay T is worth X times
the successor entry S[0,T], and choice is a logit on the logarithms of the two worths.
"""

import csv
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxgamma as jg
from benchmarks.timing import start

FOLDS, RESAMPLES = 10, 10_000


def read(path: Path | str) -> dict[str, np.ndarray]:
    with open(path, newline="", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["LaterOptionChosen"] in ("0", "1")]
    names = ("Subject", "X1", "T1", "X2", "T2", "LaterOptionChosen")
    return {name: np.array([float(row[name]) for row in rows]) for name in names}


def chain(n_states: int, n_discounts: int) -> jg.Parametric:
    """The last delay leads nowhere. The reward carries the logit's sensitivity."""
    onward = np.eye(n_states)[np.minimum(np.arange(n_states) + 1, n_states - 1)]

    def build(params: dict[str, jax.Array]) -> jg.MDP:
        discount = jnp.broadcast_to(jnp.exp(params["log_discount"]), n_states - 1)
        return jg.markov_chain(onward, params["sensitivity"], jnp.append(discount, 0))

    return jg.Parametric({"sensitivity": 1.0, "log_discount": jnp.zeros(n_discounts)}, build)


def log_losses(data: dict[str, np.ndarray]) -> Callable[[jg.MDP], jax.Array]:
    def of(mdp: jg.MDP) -> jax.Array:
        weight = jg.successor(mdp)[0]
        earlier, later = (jnp.log(data[f"X{i}"] * weight[data[f"T{i}"].astype(int)]) for i in "12")
        sign = 2 * data["LaterOptionChosen"] - 1
        return -jax.nn.log_sigmoid(sign * mdp.reward[0, 0] * (later - earlier))

    return of


def compare(
    data: dict[str, np.ndarray], training: np.ndarray
) -> dict[str, tuple[jg.Fit, np.ndarray]]:
    """For each model, a fit to each row of weights in `training`, and every choice's loss."""
    n_states, losses = int(data["T2"].max()) + 1, log_losses(data)

    def fitted(model: jg.Parametric) -> tuple[jg.Fit, np.ndarray]:
        fits = jax.vmap(lambda weights: jg.fit(model, lambda mdp: weights @ losses(mdp)))(training)
        return fits, np.array(jax.vmap(losses)(fits.mdp))

    return {
        "constant": fitted(chain(n_states, 1)),
        "one a step": fitted(chain(n_states, n_states - 1)),
    }


def main(path: str) -> None:
    start()
    data, rng = read(path), np.random.default_rng(0)
    people, person = np.unique(data["Subject"], return_inverse=True)
    fold = (rng.permutation(len(people)) % FOLDS)[person]
    held_out = {}
    print(f"{len(fold)} choices by {len(people)} people")
    # The last row holds nobody out.
    for name, (fits, losses) in compare(
        data, 1.0 * (fold != np.arange(FOLDS + 1)[:, None])
    ).items():
        held_out[name] = losses[fold, np.arange(len(fold))]
        print(
            f"{name}: log loss {losses[-1].mean():.4f} in sample, "
            f"{held_out[name].mean():.4f} held out"
        )
        print(f"  discounts {fits.mdp.discount[-1, :-1, 0].round(3)}, {fits}")
    gains, counts = (
        np.bincount(person, held_out["constant"] - held_out["one a step"]),
        np.bincount(person),
    )
    drawn = rng.integers(len(people), size=(RESAMPLES, len(people)))
    low, high = np.percentile(gains[drawn].sum(1) / counts[drawn].sum(1), [2.5, 97.5])
    print(
        f"held-out gain {gains.sum() / counts.sum():.4f} a choice; "
        f"95% interval {low:.4f} to {high:.4f}, by resampling people"
    )


if __name__ == "__main__":
    main(sys.argv[1])
