"""Several models as one batch."""

from collections.abc import Iterable

import jax
import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.model.mdp import MDP, require_model, unchecked
from jaxgamma.model.replacement import closed_where
from jaxgamma.model.transitions import form_of
from jaxgamma.runtime.backend import host, xp
from jaxgamma.runtime.placement import is_cheap_to_read, to_device, to_host


def stack(models: Iterable[MDP]) -> MDP:
    """A list of models as one batch, along a new first axis.

    The models must have the same states, the same actions and the same form of `transition`.

    >>> cliffs = jg.stack([jg.examples.slippery_cliff(discount) for discount in (1.0, 1.2)])
    >>> print(jg.solve(cliffs).utility[:, 2].round(1))
    [130.  182.5]
    """
    models = list(models)
    if not models:
        raise InputError("stack needs at least one model.")
    for number, model in enumerate(models):
        require_model(model)
        for what, own, first in zip(_TRAITS, _traits(model), _traits(models[0]), strict=True):
            if own != first:
                raise InputError(f"models[{number}] has {what} {own}, but models[0] has {first}.")
    with host(concrete := is_cheap_to_read(models)):
        alike = _stored_alike([expanded(x) for x in (to_host(models) if concrete else models)])
        if len(set(map(jax.tree.structure, alike))) > 1:
            raise InputError("These models store their transitions or rewards in different ways.")
        stacked = jax.tree.map(lambda *x: xp.stack(x), *alike)
    return to_device(stacked, like=models) if concrete else stacked


_TRAITS = "the shape", "the states", "the actions", "transitions of the form", "time that is"


def _traits(mdp: MDP) -> tuple[object, ...]:
    form, time = form_of(mdp.transition), "discrete" if mdp._timing is None else "continuous"
    if form.rows is None:
        raise InputError("A model with an Operator has no batch axes. Use jax.vmap.")
    shape = mdp.batch_shape + form.checked_shape()[-3:]
    kind = "dense" if form.rows.complete else type(mdp.transition).__name__
    return shape, mdp.states, mdp.actions, kind, time


def expanded(mdp: MDP) -> MDP:
    """With a copy for each instance of whatever they share."""
    batch = mdp.batch_shape
    return jax.tree.map(lambda x: xp.broadcast_to(x, batch + x.shape[len(batch) :]), mdp)


def _stored_alike(models: list[MDP]) -> list[MDP]:
    """If one model has `ends`, declared states or an array by next state, then all get it."""

    def widened(mdp: MDP, name: str, rank: int) -> jax.Array:
        rows, x = form_of(mdp.transition).rows, getattr(mdp, name)
        assert rows is not None
        x = xp.zeros_like(mdp.reward) if x is None else x
        return x if x.ndim == rank else xp.broadcast_to(rows.spread(x), rows.probability.shape)

    for name in "discount", "ends":
        if rank := max(np.ndim(getattr(x, name)) for x in models):
            models = [
                unchecked(x, _originals=x._originals, **{name: widened(x, name, rank)})
                for x in models
            ]
    if any(x._declared is not None for x in models):
        nothing = xp.zeros_like(models[0].terminal)
        models = [x if x._declared is not None else unchecked(x, _declared=nothing) for x in models]
    shapes = [{name: x.shape for name, x in model._originals.items()} for model in models]
    common = dict(set.intersection(*(set(x.items()) for x in shapes)))

    def originals(mdp: MDP) -> dict[str, jax.Array]:
        """What the models do not all keep alike goes by entry, as `discount` and `ends` now do."""
        kept, rows = {name: mdp._originals[name] for name in common}, form_of(mdp.transition).rows
        if "reward" in common or not any("reward" in x for x in shapes):
            return kept
        assert rows is not None
        reward = mdp._originals.get("reward", widened(mdp, "reward", mdp.reward.ndim + 1))
        reward = reward if reward.shape == rows.probability.shape else rows.gather(reward)
        return kept | {"reward": closed_where(~mdp.available, reward, mdp)}

    return [unchecked(x, _originals=originals(x)) for x in models]
