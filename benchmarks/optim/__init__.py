"""Evidence for `precise.optim`: the step's time, and a fine-tune."""
