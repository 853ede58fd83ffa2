"""Models: what they hold, how they are checked, and where they come from."""
