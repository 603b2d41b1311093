"""Computes the structural similarity (Wang et al., 2004) on the arrays of either framework.

In the names of arrays, B is the batch, H the height and W the width.
"""

from collections.abc import Callable

from algoperf.spec import Batch, Tensor

WINDOW = 7


def ssim(outputs_BHW: Tensor, batch: Batch, window_mean: Callable[[Tensor], Tensor]) -> Tensor:
    """Returns the SSIM between each output and its target, with their normalisation undone.

    `window_mean` is the framework's function that averages each window lying wholly in an image.
    """
    mean, std, peak = (batch[name][:, None, None] for name in ("mean", "std", "volume_max"))
    x, y = outputs_BHW * std + mean, batch["targets"] * std + mean
    data_range = peak + (peak == 0)
    c1, c2 = (0.01 * data_range) ** 2, (0.03 * data_range) ** 2
    mean_x, mean_y = window_mean(x), window_mean(y)
    products, squares = mean_x * mean_y, mean_x * mean_x + mean_y * mean_y
    unbiased = WINDOW**2 / (WINDOW**2 - 1)
    covariance = unbiased * (window_mean(x * y) - products)
    variances = unbiased * (window_mean(x * x + y * y) - squares)
    similarity = (2 * products + c1) / (squares + c1) * (2 * covariance + c2) / (variances + c2)
    return similarity.mean((1, 2)).clip(-1, 1)
