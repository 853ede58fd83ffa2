"""Finds the model that a command-line argument names."""

import sys
import warnings
from pathlib import Path

import numpy as np

from jaxgamma import examples
from jaxgamma.io.files import read
from jaxgamma.model.mdp import MDP
from jaxgamma.text import printable


def find_model(name: str, discount: float | None = None) -> tuple[MDP, dict[str, np.ndarray]]:
    """A file or an example, and any other arrays that were saved with it. Notices are printed."""
    if Path(name).is_file():
        with warnings.catch_warnings(record=True, action="always") as notices:
            found = read(name, discount)
        for notice in notices or []:
            print(f"notice: {printable(str(notice.message))}", file=sys.stderr)
        return found
    if name in examples.__all__:
        mdp = getattr(examples, name)()
        return mdp if discount is None else mdp.replace(discount=discount), {}
    raise ValueError(f"{name} is neither a file nor an example ({', '.join(examples.__all__)}).")
