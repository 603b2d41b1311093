name: Set up
description: Installs the system packages, and restores or builds the environments that a job needs.

inputs:
  all-environments:
    description: Whether to add the environments for torch_xla, XPK and XLA's GPU compiler.
    default: "false"

runs:
  using: composite
  steps:
    - run: git config --global --add safe.directory "$GITHUB_WORKSPACE" && .ci/install-packages
      shell: bash
    - uses: actions/cache@v4
      with:
        path: .venv
        key: venv-${{ hashFiles('pyproject.toml', 'constraints.txt') }}
    - if: inputs.all-environments == 'true'
      uses: actions/cache@v4
      with:
        path: .venv-*
        key: other-venvs-${{ hashFiles('pyproject.toml', 'constraints.txt') }}
    # The checkout is newer than a restored environment, so make runs pip again. That finds every
    # package in place, and only builds the C kernel.
    - run: make install
      shell: bash
