"""Trains a small GPT-2 on the bytes of input.txt. It needs `pip install transformers`."""

import numpy as np
from transformers import GPT2Config, GPT2LMHeadModel

import algoperf

text = np.memmap("input.txt", np.uint8, mode="r")  # The file may be larger than memory.
rows = text[: len(text) // 128 * 128].reshape(-1, 128)
config = GPT2Config(vocab_size=256, n_positions=128, n_embd=128, n_layer=2, n_head=4)
config.bos_token_id = config.eos_token_id = 0

workload = algoperf.make_workload(
    name="my_text",
    model=lambda: GPT2LMHeadModel(config),
    train={"input_ids": rows[: len(rows) * 9 // 10]},
    validation={"input_ids": rows[len(rows) * 9 // 10 :]},
    loss="cross_entropy",  # With no labels, each position's target is the next token.
    batch_size=16,
)
