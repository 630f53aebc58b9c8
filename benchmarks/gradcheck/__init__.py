"""How often `precise.testing.gradcheck` gives the right verdict."""
