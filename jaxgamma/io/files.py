"""Loading and saving, by a file's extension."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxgamma.io.archive import PathLike, read_archive, write_archive
from jaxgamma.model.mdp import MDP


@contextlib.contextmanager
def naming(path: PathLike) -> Iterator[None]:
    """Puts the file's name in front of a complaint about it."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def load(path: PathLike, *, discount: Any = None) -> MDP:
    """Read a model from an `.npz` archive. `discount` takes the place of the file's."""
    with naming(path):
        return read_archive(path, discount)[0]


def save(path: PathLike, mdp: MDP) -> None:
    """Write a model, or a batch, to an `.npz` archive. The write is atomic."""
    if Path(path).suffix.lower() != ".npz":
        raise ValueError(f"{path}: the name must end in .npz.")
    write_archive(path, mdp)
