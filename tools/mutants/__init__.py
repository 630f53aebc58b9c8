"""Mutation testing of the CUDA kernels and launch plans, in the emulator."""
