"""Turns a source into a stream of batches, each a function of the seed and the batch's number.

`stream.Stream.blocks` takes batch n through these steps:

1. A sampler (`samplers`, `shuffling` or `packing`) computes the indices of the batch's examples,
   and a seed for each. Its random numbers come from `rng`, which has no state.
2. The stream cuts this process's share of the batch into chunks, and calls `Source.plan` for each.
   That returns a `Load`, which holds a `request.Request` for any data that it must wait for.
3. Each load fills its own rows of the batch. For an eval of images, `eval_cache` keeps the result.
4. `Source.collate` finishes the batch on the host, and the caller's `send` copies it to the device.
5. On the device, the task's `batches.DevicePreprocess` does the rest, such as normalising images.

Small batches go through these steps several at a time, as one *block*. Slow ones are made ahead of
the training loop by a `worker_pool.WorkerPool`: its planner thread does steps 1 and 2, its loader
threads step 3, and a sender thread step 4.
"""
