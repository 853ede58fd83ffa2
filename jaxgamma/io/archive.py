"""Models as `.npz` archives of plain arrays."""

import json
import os
import zipfile
import zlib
from typing import Any

import jax
import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.io.atomic import replacing
from jaxgamma.model.dynamics import require_rows
from jaxgamma.model.mdp import MDP, timed, unchecked
from jaxgamma.model.timing import Timing
from jaxgamma.model.transitions import Successors
from jaxgamma.model.transitions.ragged import Ragged
from jaxgamma.runtime.backend import host
from jaxgamma.runtime.placement import to_host

FORMAT_VERSION = 5
"""Version 2 added ragged rows, 3 continuous time, 4 `ends` and the rest of `Timing`, and 5 the
states that were declared terminal. `save` writes the oldest version that suits.
"""
MAX_BYTES = 2**34
"""The most that an archive may hold, unpacked."""

PathLike = str | os.PathLike[str]


def write_archive(path: PathLike, mdp: MDP, **extras: Any) -> None:
    """Save a model, and any other arrays beside it."""
    arrays: dict[str, Any] = require_rows(mdp, "save").arrays()
    arrays |= {name: getattr(mdp, name) for name in ("reward", "discount", "available")}
    arrays |= {f"{name}_by_next_state": x for name, x in mdp._originals.items()}
    # As JSON, because NumPy's strings drop trailing NULs.
    names = json.dumps({"states": mdp.states, "actions": mdp.actions})
    arrays |= mdp._timing._asdict() if mdp._timing else {}
    arrays |= {} if mdp.ends is None else {"ends": mdp.ends}
    version = 4 if mdp._timing or "ends" in arrays else 2 if "starts" in arrays else 1
    if mdp._declared is not None:
        arrays["declared_terminal"], version = mdp._declared, 5
    with replacing(path) as file:
        np.savez(file, format_version=version, names=names, **arrays, **extras)


def read_archive(path: PathLike, discount: Any = None) -> tuple[MDP, dict[str, np.ndarray]]:
    """The model, and the other arrays."""
    arrays = _read_arrays(path)
    version = arrays.pop("format_version", None)
    arrays.pop("allow_pickle", None)  # Release 0.1.0 wrote this by mistake under NumPy 2.0.
    if version is not None and version.tolist() not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"it has format version {version}, and this jaxgamma reads up to {FORMAT_VERSION}. "
            "Upgrade jaxgamma."
        )
    saved_discount: Any = arrays.get("discount")
    if discount is not None:
        arrays["discount"] = discount
    if missing := [name for name in ("transition", "reward", "discount") if name not in arrays]:
        raise InputError(
            f"it has no array named {missing[0]}, only {', '.join(arrays) or 'nothing'}."
        )
    names = _parse_names(arrays.pop("names")) if version is not None and "names" in arrays else {}
    names |= {name: arrays.pop(name) for name in ("states", "actions") if name in arrays}
    stored, index = arrays.pop("transition"), arrays.pop("index", None)
    rows: Any = stored if index is None else Successors(index, stored)
    if version == 2 or (version in (3, 4, 5) and "starts" in arrays):
        if index is None or "starts" not in arrays:
            raise InputError(f"it has format version {version}, but no arrays index and starts.")
        n_actions = max(np.atleast_1d(arrays["reward"]).shape[-1], 1)
        rows = Ragged.from_rows(arrays.pop("starts"), index, stored, n_actions)
    fields = arrays.pop("reward"), arrays.pop("discount"), arrays.pop("available", None)
    if version == 5 and "declared_terminal" not in arrays:
        raise InputError("it has format version 5, but no array declared_terminal.")
    if version in (None, 5):
        names["terminal"] = arrays.pop("declared_terminal" if version else "terminal", None)
    mdp = MDP(rows, *fields, **names, ends=arrays.pop("ends", None))
    if version in (4, 5) and discount is None and mdp.ends is not None:
        mdp = unchecked(mdp, discount=MDP(rows, *fields).discount)  # It allows for `ends` already.
    # Renormalising a second time could move a last bit, and a saved model comes back exactly.
    made = to_host(require_rows(mdp, "load"))
    is_alike = (stored.dtype, stored.shape) == (made.probability.dtype, made.probability.shape)
    if version is not None and is_alike:
        with host():
            moved = np.abs(stored - made.probability) > 16 * np.finfo(stored.dtype).eps * stored
            exact = made.holding(np.where(moved | np.isnan(stored), made.probability, stored))
        mdp = unchecked(mdp, transition=jax.device_put(exact.transition))
    originals = {
        name: jax.device_put(arrays.pop(key).astype(mdp.reward.dtype))
        for name in ("reward", "discount", "ends")
        if (key := f"{name}_by_next_state") in arrays
    }
    kept = {name: x for name, x in originals.items() if name != "discount" or discount is None}
    mdp = unchecked(mdp, _originals=mdp._originals | kept)
    if version == 3:  # It lacks two arrays. A leak of 1 − Γ leaves the model as it was.
        zeros = np.zeros(mdp.reward.shape)
        leak = 1 - saved_discount if np.shape(saved_discount) == zeros.shape else zeros
        arrays |= {"leak": leak, "is_mixture": zeros}
    is_timed = version == 3 or (version in (4, 5) and "duration" in arrays)
    return timed(mdp, _pop_timing(arrays, mdp.reward.shape, version)) if is_timed else mdp, arrays


def _pop_timing(arrays: dict[str, Any], shape: tuple[int, ...], version: Any) -> Timing:
    for name in Timing._fields:
        found = arrays[name].shape if name in arrays else ()
        if found[-2:] != shape[-2:] or len(found) != len(shape):
            raise InputError(
                f"it has format version {version}, but no array {name} of shape {shape}."
            )
    return Timing(*map(arrays.pop, Timing._fields))


def _parse_names(text: np.ndarray) -> dict[str, Any]:
    try:
        names = json.loads(str(text))
        return {field: names.get(field) for field in ("states", "actions")}
    except (ValueError, AttributeError) as error:
        raise InputError(
            f"its array names is not JSON with states and actions ({error})."
        ) from error


def _read_arrays(path: PathLike) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > MAX_BYTES:
            raise InputError(
                f"it unpacks to {size / 2**30:.0f} GiB, past the limit of {MAX_BYTES >> 30} GiB."
            )
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, MemoryError, ValueError) as error:
        raise InputError(f"it is not a whole .npz archive ({error}).") from error
