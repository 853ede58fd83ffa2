"""Each built-in claim in words, with the wrong variants of it that a run must catch.

The notation: M = Σ π·Γ·T and P = Σ π·T for a policy π, and S = (I − M)⁻¹.
"""

from jaxgamma.verification.claims.check import MODEL_EXTENSIONS, Statement

AS_PRINTED = "theorem-4-as-printed"

# The paper's matrices are those of a deterministic policy.
_POLICY_EXTENSIONS = *MODEL_EXTENSIONS, "stochastic_policy"

PAPER = {
    "theorem-4": Statement(
        "Amended: give each state whose actions all have one utility a hypothetical second action, "
        "so that the differences u^Ω − u^π span Rⁿ. If following π for N steps and then Ω tends "
        "to u^π for every Ω, then Mᴺ → 0 and S = I + M + M² + ….",
        (
            "span as printed",
            "no span",
            "no horizon continuity",
            "every discount below 1",
            "discount and transition mixed apart",
            "transposed",
        ),
        _POLICY_EXTENSIONS,
    ),
    "theorem-4-converse": Statement(
        "The solvers say that π diverges if Σ Mᵗ does, and not if Mᴺ → 0.",
        ("a discount above 1 diverges",),
        _POLICY_EXTENSIONS,
    ),
    "theorem-6": Statement(
        "If every policy has ρ < 1, the MDP with reward Q* − γ·T·u* and a constant γ, solved "
        "afresh, has V* = u* and the same Q*.",
        ("original reward kept", "u* in place of Q*", "no expectation"),
        MODEL_EXTENSIONS,
    ),
    "theorem-7": Statement(
        "If every policy has ρ < 1, then u = u* − S (I − γP) (v* − v) = v − S (M − γP) (v* − v), "
        "where v is the value of π in the MDP of Theorem 6.",
        (
            "no factor (I - gamma P)",
            "sign flipped",
            "factors swapped",
            "diagonal discount for a stochastic policy",
        ),
        _POLICY_EXTENSIONS,
    ),
    AS_PRINTED: Statement(
        "If the utility vectors u^Ω span Rⁿ, and following π for N steps and then Ω tends to u^π "
        "for every Ω, then Mᴺ → 0 and S = I + M + M² + ….",
        (),
        _POLICY_EXTENSIONS,
        expected_to_fail=True,
        refutation="In this model, every policy has the same utility in some state. The theorem's "
        "hypotheses are about differences between policies, so they allow any discount on that "
        "state's loop. Here it is above 1, so the series I + M + M² + … diverges.",
    ),
}

FURTHER = {
    "theorem-2": Statement(
        "If every policy has ρ < 1, no non-stationary policy beats the stationary optimum.",
        ("any stationary policy is unbeaten",),
        MODEL_EXTENSIONS,
    ),
    "theorem-3": Statement(
        "U(s, aΠ) = R + Γ·E U(s', Π) gives R and Γ from utilities alone. For αU + β, Γ is the "
        "same, and R becomes αR + β(1 − Γ).",
        ("reward shifts by beta", "discount scales with alpha"),
        MODEL_EXTENSIONS,
    ),
    "theorem-5": Statement(
        "Values at a constant 0 < γ < 1, or at γ = 1 if every policy ends, satisfy Axioms 6 and 7.",
        ("gamma may be 0", "gamma may be 1 with no end"),
    ),
    "section-4.9": Statement(
        "If every policy has ρ < 1, regret v* − v is not negative, and Γ ≤ γ everywhere gives "
        "v ≤ u.",
        ("pessimistic whatever the discount", "regret's sign flipped"),
        _POLICY_EXTENSIONS,
    ),
    "section-5.1": Statement(
        "If π has ρ < 1, linear TD is stable for any features when each state's update is weighted "
        "by v/h, where v = 1ᵀS is its discounted visits and h = S·1 is its horizon.",
        ("stationary weights", "emphatic weights"),
        _POLICY_EXTENSIONS,
    ),
}
