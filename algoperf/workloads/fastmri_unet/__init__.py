"""A U-Net (Ronneberger et al., 2015) on the single-coil knees of fastMRI."""
