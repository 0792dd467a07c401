name: wheel

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # No extras, so that a requirement which the wheel does not declare shows.
      - run: pip install torch --index-url https://download.pytorch.org/whl/cpu
      - run: pip install .
      - run: .ci/wheel ${TAG:+"$TAG"}
        env:
          TAG: ${{ github.ref_type == 'tag' && github.ref_name || '' }}
      - if: runner.os == 'Linux'
        uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
