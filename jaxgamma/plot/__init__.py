"""Pictures, on Matplotlib: `pip install "jaxgamma[plot]"`.

Each function draws on the axes `ax`, by default the current ones, and returns them.
"""

from jaxgamma.plot.models import discount, successor
from jaxgamma.plot.network import graph
from jaxgamma.plot.results import fit_progress, value_against_utility, verification_error

__all__ = [
    "discount",
    "fit_progress",
    "graph",
    "successor",
    "value_against_utility",
    "verification_error",
]
