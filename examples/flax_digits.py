"""Trains a small Flax classifier on the 8 x 8 images of digits that come with scikit-learn."""

from flax import linen as nn
from sklearn.datasets import load_digits

import algoperf


class Classifier(nn.Module):
    """Applies one convolution, batch norm and dropout, and then a linear layer."""

    @nn.compact
    def __call__(self, images, train):
        x = nn.relu(nn.BatchNorm(not train, momentum=0.9)(nn.Conv(16, (3, 3))(images[..., None])))
        return nn.Dense(10)(nn.Dropout(0.1, deterministic=not train)(x.reshape(len(x), -1)))


digits = load_digits()
workload = algoperf.make_workload(
    name="my_digits",
    model=Classifier,
    train=(digits.images[:1500], digits.target[:1500]),
    validation=(digits.images[1500:], digits.target[1500:]),
    loss="cross_entropy",
    target_metric_name="accuracy",
)
