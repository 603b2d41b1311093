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

env:
  ALGOPERF_REQUIRE_ALL: "1"

# The packages in .ci/install-packages are Debian's, so each job runs in a Debian container.
jobs:
  lint-and-quick-tests:
    runs-on: ubuntu-latest
    container:
      image: python:3.11-bookworm
      options: --init --shm-size=2g
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/set-up
      - run: make lint test-quick

  tests:
    name: tests (${{ matrix.name }})
    runs-on: ubuntu-latest
    container:
      image: python:3.11-bookworm
      options: --init --shm-size=2g
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: workloads and training
            tests: tests/workloads tests/training
          - name: runner and ranks
            tests: tests/runner tests/distributed
          - name: all others
            tests: >-
              --ignore=tests/workloads --ignore=tests/training
              --ignore=tests/runner --ignore=tests/distributed
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # A test reads the history of tests/surface.txt.
      - uses: ./.github/actions/set-up
        with:
          all-environments: "true"
      - run: make test-only TESTS="${{ matrix.tests }}"
