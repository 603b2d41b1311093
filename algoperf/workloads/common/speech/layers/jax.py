"""Implements the layers that both speech models use, in JAX.

In the names of arrays, B is the batch, N the audio samples, T the frames, W the samples of one
frame, F the mel bands and D the model's width. `valid` is 1 on data and 0 on padding, and
`paddings` is the opposite.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from algoperf.workloads.common.speech import features
from algoperf.workloads.common.speech.task import (
    BATCH_NORM_EPS,
    BATCH_NORM_MOMENTUM,
    LAYER_NORM_EPS,
    SpeechConfig,
)
from algoperf.workloads.jax import Pass

Pair: TypeAlias = tuple[Array, Array]  # Values, and their paddings.
Activation: TypeAlias = Callable[[Array], Array]

XAVIER = nn.initializers.xavier_uniform()


def dense(width: int, forward_pass: Pass) -> nn.Dense:
    return nn.Dense(width, dtype=forward_pass.dtype, kernel_init=XAVIER)


def _power_on_each_device(x_BTW: Array) -> Array:
    """Returns the power spectrum, with each device transforming only its own rows.

    Left to itself, XLA would gather the whole batch for an FFT.
    """
    power = functools.partial(features.power_spectrum, jnp)
    mesh = jax.typeof(x_BTW).sharding.mesh
    if mesh.auto_axes == ("batch",) and len(x_BTW) % mesh.size == 0:
        power = jax.shard_map(power, mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch"))
    return power(x_BTW)


class FrontEnd(nn.Module):
    """Turns audio into log-mel features, and applies SpecAugment in training.

    It computes in float32 under any precision, because a spectrum has a wide range.
    """

    config: SpeechConfig

    def __call__(self, audio_BN: Array, paddings_BN: Array, forward_pass: Pass) -> Pair:
        x_BTF, paddings_BT = features.log_mel(
            jnp, features.constants(), audio_BN, paddings_BN, _power_on_each_device
        )
        if forward_pass.training and (counts := self.config.mask_counts):
            draws = (
                jax.random.uniform(self.make_rng("dropout"), (2, len(x_BTF), n)) for n in counts
            )
            x_BTF = features.spec_augment(jnp, x_BTF, paddings_BT, *draws)
        return x_BTF, paddings_BT


class Subsample(nn.Module):
    """Reduces the frames to a quarter with two strided convolutions, then projects to `width`."""

    width: int
    activation: Activation

    @nn.compact
    def __call__(self, x_BTF: Array, paddings_BT: Array, forward_pass: Pass) -> Pair:
        x_BTFD = x_BTF[..., None]
        for name in ("Conv2dSubsampling_0", "Conv2dSubsampling_1"):
            conv = nn.Conv(
                self.width, (3, 3), 2, dtype=forward_pass.dtype, kernel_init=XAVIER, name=name
            )
            x_BTFD, paddings_BT = self.activation(conv(x_BTFD)), paddings_BT[:, ::2]
            x_BTFD *= (1 - paddings_BT[..., None, None]).astype(x_BTFD.dtype)
        return dense(self.width, forward_pass)(x_BTFD.reshape(*paddings_BT.shape, -1)), paddings_BT


def _rescaled(module: nn.Module, centred_BTD: Array, variance: Array, eps: float) -> Array:
    """Divides centred values by their standard deviation, and applies a learnt gain and bias.

    The gain is 1 + scale, so weight decay pulls it towards 1.
    """
    shape = centred_BTD.shape[-1:]
    scale_D, bias_D = (module.param(n, nn.initializers.zeros, shape) for n in ("scale", "bias"))
    return centred_BTD * jax.lax.rsqrt(variance + eps) * (1 + scale_D) + bias_D


class LayerNorm(nn.Module):
    """Normalises each frame over its features, in float32."""

    @nn.compact
    def __call__(self, x_BTD: Array) -> Array:
        centred_BTD = x_BTD - x_BTD.mean(-1, jnp.float32, keepdims=True)
        variance_BT1 = jnp.square(centred_BTD).mean(-1, keepdims=True)
        return _rescaled(self, centred_BTD, variance_BT1, LAYER_NORM_EPS)


class BatchNorm(nn.Module):
    """Normalises each feature over the frames of the batch that are not padding.

    Under `pmap`, each device uses only its own examples, unless `over_devices` is set.
    """

    over_devices: bool

    @nn.compact
    def __call__(self, x_BTD: Array, valid_BT1: Array, forward_pass: Pass) -> Array:
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, x_BTD.shape[-1:])
        running_var = self.variable("batch_stats", "var", jnp.ones, x_BTD.shape[-1:])
        mean_D, var_D = running_mean.value, running_var.value
        if not forward_pass.use_running_average:
            mean_D = self._mean(x_BTD, valid_BT1)
            var_D = self._mean(jnp.square(x_BTD - mean_D), valid_BT1)
            for running, new_D in ((running_mean, mean_D), (running_var, var_D)):
                running.value += BATCH_NORM_MOMENTUM * (new_D - running.value)
        return _rescaled(self, x_BTD - mean_D, var_D, BATCH_NORM_EPS) * valid_BT1

    def _mean(self, x_BTD: Array, valid_BT1: Array) -> Array:
        """Returns each feature's mean over the frames that are not padding."""
        totals = (x_BTD * valid_BT1).sum((0, 1)), valid_BT1.sum()
        if self.over_devices:
            with contextlib.suppress(NameError):  # Outside pmap, the batch is whole already.
                totals = jax.lax.psum(totals, "batch")
        return totals[0] / totals[1]
