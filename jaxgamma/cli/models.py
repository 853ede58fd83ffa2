"""Finds the model that a command-line argument names."""

from pathlib import Path

import numpy as np

from jaxgamma import examples
from jaxgamma.io.archive import read_archive
from jaxgamma.io.files import naming
from jaxgamma.model.mdp import MDP


def find_model(name: str) -> tuple[MDP, dict[str, np.ndarray]]:
    """A file or an example, and any other arrays that were saved with it."""
    if Path(name).is_file():
        with naming(name):
            return read_archive(name)
    if name in examples.__all__:
        return getattr(examples, name)(), {}
    raise ValueError(f"{name} is neither a file nor an example ({', '.join(examples.__all__)}).")
