"""Who holds which tokens, and which keys go where at each step. NumPy only."""
