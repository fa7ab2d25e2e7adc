name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        # 3.11 resolves to older releases of zarr, rasterio and rioxarray than 3.13 does.
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: .ci/run

  windows:
    runs-on: windows-latest
    timeout-minutes: 45
    env:
      PYTHONUTF8: "1" # the tests read the docs
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      # These tests send POSIX signals.
      - run: python bootstrap.py test -k "not ctrl_c and not killing_a_worker"

  macos:
    runs-on: macos-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: brew install libomp # for XGBoost and LightGBM
      - run: python bootstrap.py test

  lowest:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Pin each dependency to its lowest declared version
        run: |
          grep -oP '"\K[\w-]+(\[[\w,]+\])?>=[\d.]+' pyproject.toml |
            sed -E '/^hatchling>/d; s/(\[.*\])?>=/==/' | tee "$RUNNER_TEMP/lowest.txt"
      - name: Install
        # pip takes many minutes over these pins, and import-linter needs a later click.
        # The dev extra pins a later PyTorch and torchvision, so those pins are overridden.
        run: |
          pip install uv==0.14.0
          echo import-linter > "$RUNNER_TEMP/unwanted.txt"
          (grep '^torch==' "$RUNNER_TEMP/lowest.txt"; echo torchvision==0.20.1) > "$RUNNER_TEMP/torch.txt"
          uv pip install --system --editable ".[dev]" --constraints "$RUNNER_TEMP/lowest.txt" \
            --overrides "$RUNNER_TEMP/torch.txt" --excludes "$RUNNER_TEMP/unwanted.txt"
      - run: pytest --numprocesses 2 --dist loadgroup

  newest:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.14" # the newest for which every library has a wheel
      - name: Install the newest release of every library
        # The dev extra pins PyTorch, and its pyGAM and stackstac would hold back SciPy and pandas.
        run: |
          pip install uv==0.14.0
          printf 'torch\ntorchvision\npandas\nscipy\n' > "$RUNNER_TEMP/unpinned.txt"
          uv pip install --system --editable ".[dev]" --overrides "$RUNNER_TEMP/unpinned.txt"
      - run: pytest --numprocesses 2 --dist loadgroup
