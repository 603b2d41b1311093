"""Shampoo over the search space of Dahl et al. (2023), with the rule of leaders/shampoo."""

from algoperf.algorithms.leaders.shampoo.jax import submission as rule

get_batch_size = rule.get_batch_size
data_selection = rule.data_selection
init_optimizer_state = rule.init_optimizer_state
update_params = rule.update_params
