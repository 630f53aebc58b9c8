"""What every tool shares. It imports nothing else of the package, so that any part may use it."""
