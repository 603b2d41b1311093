# The runner's image for `algoperf suite run --executor=xpk`. This file has not been built or run.
#
#   docker build --tag=IMAGE .                                # JAX, with or without Pathways
#   docker build --tag=IMAGE --build-arg=FRAMEWORK=xla .      # torch_xla
#
# The two need different versions of libtpu, so each has its own image.
FROM python:3.11-bookworm
ARG FRAMEWORK=jax

RUN apt-get update && apt-get install -y --no-install-recommends libjpeg-dev \
    && rm -rf /var/lib/apt/lists/*

# A job's command has the paths that the suite has, so keep submissions below this folder.
WORKDIR /algoperf
COPY . .
RUN if [ "$FRAMEWORK" = xla ]; then pip install --no-cache-dir '.[xla,gcs]' 'torch_xla[tpu]'; \
    else pip install --no-cache-dir '.[pathways,gcs]' 'jax[tpu]'; fi
