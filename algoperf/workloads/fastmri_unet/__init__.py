"""Defines `fastmri` and its variants, which reconstruct MRI images from undersampled scans.

The model is a U-Net (Ronneberger et al., 2015), the data is fastMRI's single-coil knee scans, and
the target metric is the structural similarity (SSIM).
"""
