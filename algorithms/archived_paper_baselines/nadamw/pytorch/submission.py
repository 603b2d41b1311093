"""Trains with NAdamW, over the search space of Dahl et al. (2023).

The code is the benchmark's baseline, in baselines/external_tuning/. At step t, counted from 1, each
parameter p with gradient g is updated as follows:

    m <- b1 m + (1 - b1) g
    v <- b2 v + (1 - b2) g^2
    p <- p - lr ((b1 m + (1 - b1) g) / (1 - b1^t) / (sqrt(v / (1 - b2^t)) + eps) + weight_decay p)

Here b1 is 1 - `one_minus_beta1` and b2 is `beta2`. The learning rate lr warms up linearly, and then
follows a cosine to 0 at the workload's step hint.
"""

from algoperf.algorithms.baselines.external_tuning import pytorch_nadamw_full_budget as rule

get_batch_size = rule.get_batch_size
data_selection = rule.data_selection
init_optimizer_state = rule.init_optimizer_state
update_params = rule.update_params
