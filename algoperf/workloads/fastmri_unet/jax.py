"""Implements the U-Net in JAX, with Flax's default initialisation.

In the names of arrays, B is the batch, H the height, W the width and C the channels.
"""

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from algoperf import spec
from algoperf.workloads.fastmri_unet.ssim import WINDOW, ssim
from algoperf.workloads.fastmri_unet.task import INSTANCE_NORM_EPS, LAYER_NORM_EPS, LEAK, UNetConfig
from algoperf.workloads.jax import JaxWorkload, Pass, dropout, masked_losses


def _instance_norm(x_BHWC: Array) -> Array:
    """Normalises each channel of each image, in at least float32, with no gain or bias."""
    wide_BHWC = x_BHWC.astype(jnp.promote_types(x_BHWC.dtype, jnp.float32))
    centred_BHWC = wide_BHWC - wide_BHWC.mean((1, 2), keepdims=True)
    variance_B11C = jnp.square(centred_BHWC).mean((1, 2), keepdims=True)
    return (centred_BHWC * jax.lax.rsqrt(variance_B11C + INSTANCE_NORM_EPS)).astype(x_BHWC.dtype)


def _activate(config: UNetConfig, x: Array) -> Array:
    return jnp.tanh(x) if config.use_tanh else nn.leaky_relu(x, LEAK)


class ConvBlock(nn.Module):
    """Applies a 3 x 3 convolution, a norm, the activation and dropout of channels, twice."""

    config: UNetConfig
    width: int

    @nn.compact
    def __call__(self, x_BHWC: Array, forward_pass: Pass) -> Array:
        for _ in range(2):
            x_BHWC = nn.Conv(self.width, (3, 3), use_bias=False, dtype=forward_pass.dtype)(x_BHWC)
            if self.config.use_layer_norm:
                norm = nn.LayerNorm(LAYER_NORM_EPS, forward_pass.dtype, reduction_axes=(1, 2, 3))
                x_BHWC = norm(x_BHWC)
            else:
                x_BHWC = _instance_norm(x_BHWC)
            x_BHWC = _activate(self.config, x_BHWC)
            mask_shape = (len(x_BHWC), 1, 1, self.width)
            x_BHWC = dropout(self, x_BHWC, forward_pass.dropout_rate, mask_shape)
        return x_BHWC


class TransposeConvBlock(nn.Module):
    """Doubles the height and width by a transposed convolution, then normalises and activates."""

    config: UNetConfig
    width: int

    @nn.compact
    def __call__(self, x_BHWC: Array, forward_pass: Pass) -> Array:
        upsample = nn.ConvTranspose(
            self.width, (2, 2), (2, 2), use_bias=False, dtype=forward_pass.dtype
        )
        return _activate(self.config, _instance_norm(upsample(x_BHWC)))


class UNet(nn.Module):
    """Halves the image at each level, then doubles it again, joining in each level's features."""

    config: UNetConfig

    @nn.compact
    def __call__(self, x_BHW: Array, forward_pass: Pass) -> Array:
        config, x_BHWC, skips = self.config, x_BHW[..., None], []
        for width in config.widths:
            skips.append(ConvBlock(config, width)(x_BHWC, forward_pass))
            x_BHWC = nn.avg_pool(skips[-1], (2, 2), (2, 2))
        x_BHWC = ConvBlock(config, 2 * config.widths[-1])(x_BHWC, forward_pass)
        for width in reversed(config.widths):
            x_BHWC, skip_BHWC = TransposeConvBlock(config, width)(x_BHWC, forward_pass), skips.pop()
            pad_widths = [(0, a - b) for a, b in zip(skip_BHWC.shape, x_BHWC.shape, strict=True)]
            x_BHWC = jnp.concatenate([jnp.pad(x_BHWC, pad_widths, "reflect"), skip_BHWC], axis=-1)
            x_BHWC = ConvBlock(config, width)(x_BHWC, forward_pass)
        return nn.Conv(1, (1, 1), dtype=forward_pass.dtype)(x_BHWC)[..., 0]


def window_mean(x_BHW: Array) -> Array:
    """Returns the mean of each SSIM window that lies wholly inside the image."""
    return nn.avg_pool(x_BHW[..., None], (WINDOW, WINDOW))[..., 0]


class Workload(JaxWorkload):
    """Trains the U-Net on fastMRI in JAX, with the mean absolute error as its loss."""

    output_layer = "Conv_0"

    def build_model(self) -> nn.Module:
        return UNet(self.task.model)

    def example_inputs(self) -> Array:
        side = self.task.model.smallest_image
        return jnp.zeros((1, side, side))

    def loss_fn(
        self,
        label_batch: Array,
        logits_batch: Array,
        mask_batch: Array | None = None,
        label_smoothing: float = 0.0,
    ) -> dict[str, Array]:
        return masked_losses(jnp.abs(logits_batch - label_batch).mean((1, 2)), mask_batch)

    def _output_metrics(self, outputs_BHW: Array, batch: spec.Batch) -> dict[str, Array]:
        loss_B = self.loss_fn(batch["targets"], outputs_BHW)["per_example"]
        return {"ssim": ssim(outputs_BHW, batch, window_mean), "loss": loss_B}
