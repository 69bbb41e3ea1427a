name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.legs || 'usual legs' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        legs: ["", slow, families, package, minimum, aarch64, sanitize]
    env:
      VERBLINE_NO_SKIP: 1
    steps:
      - uses: actions/checkout@v4
      - name: Allow the user namespaces that Ubuntu forbids
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: scripts/test ${{ matrix.legs }}
