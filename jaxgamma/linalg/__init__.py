"""(I − M)⁻¹ for non-negative M, and nothing of MDPs."""
