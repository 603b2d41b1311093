# An image with the runner. This file has not been built or run.
#
#   docker build --tag=IMAGE --build-arg=FRAMEWORK=cuda12 .   # PyTorch and JAX on a V100 or later
#   docker build --tag=IMAGE --build-arg=FRAMEWORK=cuda13 .   # the same, on a driver from 580
#   docker build --tag=IMAGE .                                # JAX on TPUs, with or without Pathways
#   docker build --tag=IMAGE --build-arg=FRAMEWORK=xla .      # torch_xla on TPUs
#   docker run --gpus=all --ipc=host IMAGE algoperf selftest
#
# The wheels bring CUDA's libraries, and the container runtime brings the driver. JAX and torch_xla
# need different versions of libtpu, so each has its own image for `suite run --executor=xpk`.
FROM python:3.11-bookworm
ARG FRAMEWORK=jax
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

RUN apt-get update && apt-get install -y --no-install-recommends libjpeg-dev \
    && rm -rf /var/lib/apt/lists/*

# A job's command has the paths that the suite has, so keep submissions below this folder.
WORKDIR /algoperf
COPY . .
RUN case "$FRAMEWORK" in \
    cuda12 | cuda13) pip install --no-cache-dir ".[$FRAMEWORK,gcs]" ;; \
    jax) pip install --no-cache-dir '.[tpu,pathways,gcs]' ;; \
    xla) pip install --no-cache-dir '.[xla,gcs]' 'torch_xla[tpu]' ;; \
    *) echo "FRAMEWORK must be cuda12, cuda13, jax or xla." >&2; exit 1 ;; \
    esac
