"""Violations as files, which can be checked again on another machine."""

from pathlib import Path

import jax
import numpy as np

from jaxgamma.io.archive import write_archive
from jaxgamma.model.mdp import MDP
from jaxgamma.runtime.random_numbers import repeatable
from jaxgamma.verification.claims.case import prospect_of
from jaxgamma.verification.claims.check import Verdict, judge
from jaxgamma.verification.claims.paper import paper_claims
from jaxgamma.verification.run.plan import BUILT_IN
from jaxgamma.verification.run.report import Report


def save_violations(report: Report, folder: Path) -> dict[str, Path]:
    """Save each claim's worst violation: the model, its key, and the policy and γ drawn from it."""
    saved = {}
    for name, tally in report.items():
        unexpected = tally.violated and not report._statements[name].expected_to_fail
        if unexpected and tally.worst_index is not None:
            model, key = report.instance(tally.worst_index, name)
            policy, gamma, _ = prospect_of(model, key)
            # The other claims change the model before they draw.
            drawn = {"policy": policy, "gamma": gamma} if name in paper_claims else {}
            size = f"{model.n_states}x{model.n_actions}"
            saved[name] = folder / f"{name}-{size}-seed{report.seed}-{tally.worst_index}.npz"
            folder.mkdir(parents=True, exist_ok=True)
            key_data = jax.random.key_data(key)
            write_archive(saved[name], model, claim=name, key=key_data, **drawn)
    return saved


def recheck(model: MDP, extras: dict[str, np.ndarray]) -> tuple[str, Verdict, float] | None:
    """A saved violation's claim, verdict and error over tolerance here. None for a plain model."""
    name = str(extras.get("claim"))
    if name not in BUILT_IN or "key" not in extras:
        return None
    verdict, ratio = judge(name, BUILT_IN[name](model, repeatable(extras["key"])))
    return name, Verdict(int(verdict)), float(ratio)
