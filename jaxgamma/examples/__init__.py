"""Standard models. The command line knows each that needs no argument by its function's name."""

from jaxgamma.examples.grids import four_rooms, gridworld
from jaxgamma.examples.published import (
    call_option,
    cliff,
    consol,
    hills,
    inventory,
    river_swim,
    slippery_cliff,
)

__all__ = [
    "call_option",
    "cliff",
    "consol",
    "four_rooms",
    "gridworld",
    "hills",
    "inventory",
    "river_swim",
    "slippery_cliff",
]
