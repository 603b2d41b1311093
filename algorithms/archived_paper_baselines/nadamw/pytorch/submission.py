"""NAdamW, as Dahl et al. (2023) tuned it. The rule is in the benchmark's baseline."""

from algoperf.algorithms.baselines.external_tuning import pytorch_nadamw_full_budget as rule

get_batch_size = rule.get_batch_size
data_selection = rule.data_selection
init_optimizer_state = rule.init_optimizer_state
update_params = rule.update_params
