"""Lists the packages, and builds the optional C kernel. Pillow does its work if the build fails."""

import os
import sys
from glob import glob
from pathlib import Path

from setuptools import Extension, find_packages, setup


def libjpeg_turbo_prefixes() -> list[str]:
    """Returns the prefix of conda's or Homebrew's libjpeg-turbo in a list, if there is one.

    A compiler does not search there by itself, as it does for the system's own packages.
    """
    conda = [sys.prefix, os.environ.get("CONDA_PREFIX"), sys.base_prefix]
    homebrew = [os.environ.get("HOMEBREW_PREFIX"), "/opt/homebrew", "/usr/local"]
    for prefix in filter(None, [*conda, *(top and f"{top}/opt/jpeg-turbo" for top in homebrew)]):
        # This header tells it from plain libjpeg. /usr is the system's, and needs no flags.
        if prefix != "/usr" and Path(prefix, "include/turbojpeg.h").is_file():
            return [prefix]
    return []


prefixes = libjpeg_turbo_prefixes()
kernel = Extension(
    "algoperf.data.images.kernel._native",
    sources=sorted(glob("algoperf/data/images/kernel/*.c")),
    depends=sorted(glob("algoperf/data/images/kernel/*.h")),
    include_dirs=[f"{prefix}/include" for prefix in prefixes],
    library_dirs=[f"{prefix}/lib" for prefix in prefixes],
    runtime_library_dirs=[f"{prefix}/lib" for prefix in prefixes],
    libraries=["jpeg", "m"],
    # A fused multiply-add would round differently from Pillow.
    extra_compile_args=["-std=gnu11", "-O3", "-ffp-contract=off", "-fno-wrapv"],
    extra_link_args=["-Wl,-Bsymbolic"] if sys.platform == "linux" else [],
    optional=True,
)
packages = find_packages(include=["algoperf", "algoperf.*", "algorithmic_efficiency"])
# pyproject.toml maps algoperf._algorithms to the folder algorithms/.
setup(packages=[*packages, "algoperf._algorithms"], ext_modules=[kernel])
