name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  # Style, types, the manual, and the tests with TensorFlow and on the simulated GPU.
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run
        env:
          PIP_NO_CACHE_DIR: "1" # PyTorch's CUDA wheels would take the runner's disk twice.

  other-systems:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
        versions:
          - { python: "3.10", torch: "torch==2.7.*" }
          - { python: "3.14", torch: "torch" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    env:
      OMP_NUM_THREADS: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.versions.python }}
      - run: pip install "${{ matrix.versions.torch }}" torchvision --index-url https://download.pytorch.org/whl/cpu
      - run: pip install -e ".[dev]"
      - run: pytest -q -m "not heavy" -n auto --dist worksteal
      - run: fullres doctor
      - if: matrix.versions.torch == 'torch'
        run: mypy
