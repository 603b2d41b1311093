"""Its bytes are part of the stored trial, which refuses any other."""

import collections
import random

import numpy as np
import torch

from algoperf import spec


def get_batch_size(workload_name):
    return 16


def init_optimizer_state(workload, model, *_):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    return {"optimizer": optimizer, "scheduler": scheduler, "draws": collections.deque(maxlen=3)}


def data_selection(workload, input_queue, *_):
    return next(input_queue)


def update_params(workload, current_param_container, optimizer_state, batch, rng, **_):
    model, mode = current_param_container, spec.ForwardPassMode.TRAIN
    optimizer_state["draws"].append(np.float32(random.random()))
    logits, _ = workload.model_fn(model, batch, None, mode, rng, True)
    loss = workload.loss_fn(batch["targets"], logits)["summed"]
    (float(sum(optimizer_state["draws"])) * loss).backward()
    optimizer_state["optimizer"].step()
    optimizer_state["scheduler"].step()
    return optimizer_state, model, None
