import mdptoolbox.example
import numpy as np
import pytest
import scipy.sparse
from mdptoolbox.mdp import PolicyIteration
from numpy.testing import assert_allclose
from quantecon.markov import DiscreteDP

import jaxgamma as jg

# As many states as actions, so that a wrong axis order would still fit.
RNG = np.random.default_rng(0)
T, R, BY_NEXT = (
    RNG.dirichlet(np.ones(3), (3, 3)),
    RNG.normal(size=(3, 3)),
    RNG.normal(size=(3, 3, 3)),
)


def sparse(stack):
    return [scipy.sparse.csr_matrix(m) for m in stack]


@pytest.mark.parametrize("form", ["product", "pairs", "sparse pairs"])
def test_quantecon(form):
    reward = np.where(np.eye(3, k=1), -np.inf, R)
    s, a = (x[::-1] for x in np.nonzero(np.isfinite(reward)))
    rows = scipy.sparse.csr_matrix(T[s, a]) if form == "sparse pairs" else T[s, a]
    ddp = DiscreteDP(reward, T, 0.9) if form == "product" else DiscreteDP(R[s, a], rows, 0.9, s, a)
    mdp, theirs = jg.from_quantecon(ddp), ddp.solve("pi")
    assert isinstance(mdp.transition, jg.Successors) == (form == "sparse pairs")
    assert_allclose(jg.solve(mdp).utility, theirs.v)
    assert jg.solve(mdp).policy.tolist() == theirs.sigma.tolist()


@pytest.mark.parametrize("reward", [R[0], R, BY_NEXT], ids=["state", "pair", "transition"])
@pytest.mark.parametrize("as_sparse", [False, True])
def test_toolbox(reward, as_sparse):
    # The toolbox accepts a reward by state, but its policy iteration fails on one.
    theirs = PolicyIteration(T, np.tile(reward, (3, 1)).T if reward.ndim == 1 else reward, 0.9)
    theirs.run()
    given = (
        (sparse(T), sparse(reward) if reward.ndim == 3 else reward) if as_sparse else (T, reward)
    )
    mdp = jg.from_toolbox(*given, 0.9)
    assert isinstance(mdp.transition, jg.Successors) == as_sparse
    assert_allclose(jg.solve(mdp).utility, theirs.V)


def test_the_toolbox_forest_and_a_wrong_axis_order():
    P, reward = mdptoolbox.example.forest()
    assert_allclose(jg.solve(jg.from_toolbox(P, reward, 0.9)).utility, [26.244, 29.484, 33.484])
    with pytest.raises(ValueError, match="one square matrix"):
        jg.from_toolbox(P.swapaxes(0, 1), reward, 0.9)
    with pytest.raises(ValueError, match=r"\[S, A\]"):
        jg.from_toolbox(P, reward.T, 0.9)
