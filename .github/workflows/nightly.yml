name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

env:
  ALGOPERF_REQUIRE_ALL: "1"

jobs:
  test-full:
    runs-on: ubuntu-latest
    container:
      image: python:3.11-bookworm
      options: --init --shm-size=2g
    timeout-minutes: 330
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      # The tests of each way to install need Python 3.12 as well.
      - uses: actions/setup-python@v5
        id: newer
        with:
          python-version: "3.12"
          update-environment: false
      - run: ln -s "${{ steps.newer.outputs.python-path }}" /usr/local/bin/python3.12
      - uses: ./.github/actions/set-up
      - run: make test-full
