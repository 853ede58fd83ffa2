"""The batched solvers and `verify`, beside what one would otherwise use."""
