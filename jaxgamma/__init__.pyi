from . import examples as examples
from .devices import parallel as parallel
from .io.files import load as load
from .io.files import save as save
from .io.gymnasium import from_gymnasium as from_gymnasium
from .model.mdp import MDP as MDP
from .model.mdp import markov_chain as markov_chain
from .model.sampling import random_mdp as random_mdp
from .solvers.admissibility import Certificate as Certificate
from .solvers.admissibility import certify as certify
from .solvers.control import solve as solve
from .solvers.evaluation import evaluate as evaluate
from .solvers.evaluation import q_values as q_values
from .solvers.evaluation import successor as successor
from .solvers.optimizing import Gap as Gap
from .solvers.optimizing import optimizing_mdp as optimizing_mdp
from .solvers.optimizing import value_gap as value_gap
from .solvers.radius import spectral_radius as spectral_radius
from .solvers.results import Solution as Solution
from .solvers.results import Status as Status
from .verification.check import Check as Check
from .verification.paper import paper_claims as paper_claims
from .verification.report import Report as Report
from .verification.runner import verify as verify

__version__: str
