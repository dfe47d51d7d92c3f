# The checks of .ci/run, as parallel jobs.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        target: [lint, test, test-lowest, test-ray]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Allow the network namespace that isolates Ray
        if: matrix.target == 'test-ray'
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: make ${{ matrix.target }}

  engines:
    name: make test-engines
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        id: python
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/perwatt-engines
            ~/.cache/huggingface
          key: engines-${{ steps.python.outputs.python-version }}-${{ hashFiles('.ci/*') }}
      - name: Install the engines and tools
        env:
          # The address of PyTorch's index of CPU builds: see CONTRIBUTING.md.
          PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}
        run: |
          .ci/install-engines
          .ci/install-validators
          .ci/install-prometheus
      - name: Allow the network namespaces that isolate engines
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: make test-engines
      - name: Run trials and recipes in containers, which takes root
        run: |
          .ci/install-kubernetes ~/.cache/perwatt-engines/cluster
          sudo -E env "PATH=$PATH" .ci/install-podman "$RUNNER_TEMP/podman"
          ln -sfn "$RUNNER_TEMP/podman" ~/.cache/perwatt-engines/podman
          sudo -E env "PATH=$PATH" make test-containers
          rm ~/.cache/perwatt-engines/podman
