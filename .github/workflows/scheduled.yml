name: scheduled

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # All of `.ci/run` and the heavy tests. A failure on the nightly build alone is PyTorch's change.
  everything:
    strategy:
      fail-fast: false
      matrix:
        torch: [release, nightly]
    runs-on: ubuntu-latest
    timeout-minutes: 180
    env:
      PIP_NO_CACHE_DIR: "1" # PyTorch's CUDA wheels would take the runner's disk twice.
      FULLRES_CI_VENV: /tmp/fullres-venv
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - if: matrix.torch == 'nightly'
        # A CUDA build, which the simulated GPU needs. `.ci/run` keeps the PyTorch that it finds.
        run: |
          python -m venv "$FULLRES_CI_VENV"
          "$FULLRES_CI_VENV/bin/pip" install --pre torch torchvision --index-url https://download.pytorch.org/whl/nightly/cu130
      - run: .ci/run --all

  oldest-and-newest:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    env:
      PIP_NO_CACHE_DIR: "1"
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # Three CUDA builds would not fit.
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.10
            3.14
      - run: .ci/matrix
