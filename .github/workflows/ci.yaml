name: CI

on:
  pull_request:
  push:
    tags: ["v*"]
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  check:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include:
          - {name: amd64, make: lint image test}
          - {name: arm64, make: image test-arm ARCH=arm64}
          - {name: cephadm, make: test-cephadm}
          - {name: compose, make: test-compose}
          - {name: upgrade, make: test-upgrade}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          fetch-depth: 0  # Tests build the last release from the history.
      - run: make ${{ matrix.make }}

  long:
    if: github.event_name != 'pull_request'
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          fetch-depth: 0
      - run: make test-long chaos
      - run: make test-sanitized fuzz && make test-sanitized SANITIZER=thread

  # Needs the variables IMAGE_REPOSITORY (REGISTRY/NAMESPACE) and REGISTRY_USER, and the secret REGISTRY_PASSWORD.
  publish:
    if: startsWith(github.ref, 'refs/tags/v')
    needs: [check, long]
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    env:
      REPOSITORY: ${{ vars.IMAGE_REPOSITORY }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: make image && make image ARCH=arm64
      - name: Log in
        env:
          REGISTRY_USER: ${{ vars.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: printenv REGISTRY_PASSWORD | sudo podman login --username "$REGISTRY_USER" --password-stdin "${REPOSITORY%%/*}"
      - run: make publish TAG="${GITHUB_REF_NAME#v}"
