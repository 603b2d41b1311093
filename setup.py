"""Lists the packages, and builds the optional C kernel. Pillow does its work if the build fails."""

import sys
from glob import glob

from setuptools import Extension, find_packages, setup

kernel = Extension(
    "algoperf.data.images.kernel._native",
    sources=sorted(glob("algoperf/data/images/kernel/*.c")),
    depends=["algoperf/data/images/kernel/kernel.h"],
    libraries=["jpeg", "m"],
    # A fused multiply-add would round differently from Pillow.
    extra_compile_args=["-std=gnu11", "-O3", "-ffp-contract=off", "-fno-wrapv"],
    extra_link_args=["-Wl,-Bsymbolic"] if sys.platform == "linux" else [],
    optional=True,
)
packages = find_packages(include=["algoperf", "algoperf.*", "algorithmic_efficiency"])
# pyproject.toml maps algoperf._algorithms to the folder algorithms/.
setup(packages=[*packages, "algoperf._algorithms"], ext_modules=[kernel])
