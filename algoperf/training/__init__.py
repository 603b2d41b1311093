"""Holds the train step that the built-in algorithms share, and `wrap`, which fits it to others.

Submissions import `common`, `pytorch`, `jax` and `shampoo`. Each folder has one job:

    passes/      Forward and backward passes over a step's batch.
    step/        The train step: `optimizer_state` and `update_params`.
    rules/       Helpers for writing an update rule in PyTorch.
    wrapping/    `wrap`, which builds the optimizer from the user's function.
    schedules/   A wrapped PyTorch optimizer's learning rate, from a function or a scheduler.
    needs/       What a wrapped optimizer needs besides a gradient, such as a closure.
    batch_norm/  Fresh batch statistics for weights that are evaluated but not trained at.

This package must also run under MLCommons' harness. So it imports only `algoperf.spec` and
`algoperf.jax_sharding_utils`, which that harness has too. All else goes through `harness.py`,
apart from the type `spec.Batch`, which `algoperf export` writes out.
"""
