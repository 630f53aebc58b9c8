name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - name: Make room for three CUDA builds of torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # PyPI's torch is a CUDA build, whose CMake package asks for a whole toolkit.
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: cuda
          create-args: cuda-toolkit=13.0
          init-shell: none
      - name: Run every check that needs no GPU
        run: |
          export CUDAToolkit_ROOT="$MAMBA_ROOT_PREFIX/envs/cuda"
          PATH="$PATH:$CUDAToolkit_ROOT/bin" .ci/run
        env:
          PIP_NO_CACHE_DIR: "1"

  wheels:
    if: github.event_name != 'pull_request'
    # A wheel needs a C library at least as new as the one that it was built with.
    runs-on: ubuntu-22.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.11.0", "2.13.0", "2.14.1"]
        python: ["3.10", "3.11", "3.12", "3.13"]
    env:
      TORCH_CUDA_ARCH_LIST: "7.5;8.0;9.0;10.0;12.0+PTX"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install torch and nvcc
        run: >-
          pip install --no-cache-dir torch==${{ matrix.torch }} 'cuda-toolkit[nvcc]'
          ninja 'setuptools>=70.1'
      - run: make wheel
      - name: Use the wheel with no compiler and an empty cache
        run: |
          pip install dist/*.whl
          cd "$RUNNER_TEMP"
          CXX=none TORCH_EXTENSIONS_DIR="$PWD/empty" python -m precise --require-cuda
      - uses: actions/upload-artifact@v4
        with:
          name: torch-${{ matrix.torch }}-python-${{ matrix.python }}
          path: dist/*.whl
          if-no-files-found: error
