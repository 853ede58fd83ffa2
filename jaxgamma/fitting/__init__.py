"""Learning R and Γ from utilities, preferences and behaviour."""
