"""Times the ops beside their rivals. Run `python -m benchmarks.kernels --help`."""
