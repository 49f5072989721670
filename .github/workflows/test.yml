name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      CARGO_INCREMENTAL: 0
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Make room for PyTorch and the toolchains
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - name: Allow the namespaces that the Ray and torchrun tests run in
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      # The runner has Rust, a C++ compiler and conda, and sets CI=true.
      - run: scripts/test
      - run: scripts/test ports
