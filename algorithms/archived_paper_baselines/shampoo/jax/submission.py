"""Trains with Shampoo (Gupta et al., 2018), over the search space of Dahl et al. (2023).

Shampoo multiplies each block of the gradient by an inverse root of its second-moment matrix along
each axis. The code and the full update rule are in leaders/shampoo/.
"""

from algoperf.algorithms.leaders.shampoo.jax import submission as rule

get_batch_size = rule.get_batch_size
data_selection = rule.data_selection
init_optimizer_state = rule.init_optimizer_state
update_params = rule.update_params
