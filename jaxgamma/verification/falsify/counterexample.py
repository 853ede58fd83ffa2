"""What `falsify` finds."""

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxgamma.errors import InputError
from jaxgamma.io.archive import PathLike, write_archive
from jaxgamma.io.atomic import replacing
from jaxgamma.io.files import save
from jaxgamma.model.display import model_rows
from jaxgamma.model.dynamics import require_rows
from jaxgamma.model.mdp import MDP
from jaxgamma.model.transitions import form_of
from jaxgamma.text import printable, text_table
from jaxgamma.verification.claims.check import Check

_DIGITS = 15


def _text(x: Any) -> str:
    if _is_model(x):
        return str(x)
    formats: Any = {"float_kind": lambda number: f"{number:.{_DIGITS}g}"}
    return np.array2string(np.asarray(x), separator=", ", formatter=formats, threshold=sys.maxsize)


def _is_model(x: Any) -> bool:
    return isinstance(x, MDP)


class _Found(NamedTuple):
    model: Any
    """An MDP, or whatever the given `models` returned."""
    key: PRNGKeyArray
    check: Check


@jax.tree_util.register_pytree_node_class
class Counterexample(_Found):
    """A model on which a claim fails, in float64. It unpacks as `model, key, check`.

    `claim(model, key)` gives `check`, or `claim(model, inputs)` does if the claim has `inputs`.
    Its printout has every digit that matters.

    >>> found = jg.falsify(lambda model, key: jg.Check(jg.solve(model).utility.max(), 1.5))
    >>> print(found)
    Counterexample: error 2 against a tolerance of 1.5
    state  action  next state  reward  discount
    0      0       0                1       0.5
    """

    inputs: Any = None

    def __new__(cls, model: Any, key: PRNGKeyArray, check: Check, inputs: Any = None) -> Self:
        found = super().__new__(cls, model, key, check)
        found.inputs = inputs
        return found

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**self._asdict() | {"inputs": self.inputs} | changes)

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        return (*self, self.inputs), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Any, ...]) -> Self:
        return cls(*children)

    def _named_inputs(self) -> dict[str, np.ndarray]:
        leaves = jax.tree.leaves_with_path(self.inputs)
        return {f"inputs{jax.tree_util.keystr(path)}": np.asarray(x) for path, x in leaves}

    def save(self, path: PathLike) -> None:
        """Write the model as `jaxgamma.save` does.

        An `.npz` also holds `key`, for `jax.random.wrap_key_data`, and each array of the inputs
        under its printed name. It can hold several models of one shape, such as a pair, as a batch.
        A table has no room for inputs, so they go beside it, in `NAME.inputs.json`.
        """
        models = jax.tree.leaves(self.model, _is_model)
        shapes = {(jax.tree.structure(x), *map(np.shape, jax.tree.leaves(x))) for x in models}
        if not all(map(_is_model, models)) or len(shapes) != 1:
            raise InputError("Only a model, or several of one shape, can be saved as a model file.")
        with jax.enable_x64(True):
            model = models[0]
            model = jax.tree.map(lambda *x: jnp.stack(x), *models) if len(models) > 1 else model
            if Path(path).suffix.lower() != ".npz":
                save(path, model)
                return self._save_inputs(Path(path).with_suffix(".inputs.json"))
            require_rows(model, "save")
            key = jax.random.key_data(self.key)
            return write_archive(path, model, key=key, **self._named_inputs())

    def _save_inputs(self, path: Path) -> None:
        if arrays := {name: x.tolist() for name, x in self._named_inputs().items()}:
            with replacing(path) as file:
                file.write(json.dumps({"format_version": 1, **arrays}).encode())

    def __repr__(self) -> str:
        error, tolerance, applies = map(np.ravel, np.broadcast_arrays(*map(np.asarray, self.check)))
        error, tolerance = error.astype(float), tolerance.astype(float)
        failing = applies.astype(bool) & (tolerance != np.inf) & ~(error <= tolerance)
        with np.errstate(invalid="ignore"):
            worst = np.argmax(np.where(failing, error - tolerance, -np.inf))
        numbers = f"error {error[worst]:g} against a tolerance of {tolerance[worst]:g}"
        lines = [f"Counterexample: {numbers}"]
        for path, part in jax.tree.leaves_with_path(self.model, _is_model):
            if path:
                lines.append(printable(f"model{jax.tree_util.keystr(path)}:"))
            whole = _is_model(part) and not part.batch_shape
            tabular = whole and form_of(part.transition).rows is not None
            lines.append(text_table(model_rows(part, _DIGITS), left=3) if tabular else _text(part))
        lines += [f"{printable(name)} = {_text(x)}" for name, x in self._named_inputs().items()]
        return "\n".join(lines)
