"""Trains with the self-tuning baseline: NAdamW (Dahl et al., 2023) with fixed hyperparameters.

They are the fifth point of the external-tuning baseline's search space. The code and the update
rule are in baselines/external_tuning/.
"""

from algoperf.algorithms.baselines.external_tuning import jax_nadamw_full_budget as nadamw

from algoperf.training.common import with_hyperparameters

get_batch_size = nadamw.get_batch_size
data_selection = nadamw.data_selection
init_optimizer_state, update_params = with_hyperparameters(
    nadamw.init_optimizer_state,
    nadamw.update_params,
    learning_rate=0.0017486387539278373,
    one_minus_beta1=0.06733926164,
    beta2=0.9955159689799007,
    weight_decay=0.08121616522670176,
    warmup_factor=0.02,
    label_smoothing=0.0,
    dropout_rate=0.1,
)
