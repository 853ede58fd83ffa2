"""Pictures, on Matplotlib: `pip install "jaxgamma[plot]"`.

Each function draws on the axes `ax`, by default the current ones, and returns them.
"""

from jaxgamma.plot.grids import grid
from jaxgamma.plot.models import discount, graph, successor
from jaxgamma.plot.results import fit_progress, trace, value_against_utility, verification_error

__all__ = [
    "discount",
    "fit_progress",
    "graph",
    "grid",
    "successor",
    "trace",
    "value_against_utility",
    "verification_error",
]
