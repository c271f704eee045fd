# The server, which is the default target, and the teacher worker (--target teacher, or
# teacher-vllm). See docs/operations.md.

# Debian or Ubuntu. The server gets its CUDA back end if BUILD_IMAGE has nvcc, and RUNTIME_IMAGE
# then needs cuBLAS. For the CPU alone, set both to ubuntu:24.04.
ARG BUILD_IMAGE=nvidia/cuda:13.0.1-devel-ubuntu24.04
ARG RUNTIME_IMAGE=nvidia/cuda:13.0.1-runtime-ubuntu24.04
# Python 3.10 or later, with venv. PyTorch brings its own CUDA libraries.
ARG PYTHON_IMAGE=python:3.12-slim
# Has vLLM, pip, and the compilers that vLLM needs while it runs.
ARG VLLM_IMAGE=vllm/vllm-openai:v0.32.0


# A stage of its own keeps the compilers out of the image. The worker needs no CUDA back end.
FROM ${PYTHON_IMAGE} AS wheel
COPY . /src
RUN --mount=type=cache,id=lossd-pip,target=/root/.cache/pip \
    --mount=type=cache,id=lossd-ccache,target=/ccache python3 -m venv /opt/pip && \
    CCACHE_DIR=/ccache /opt/pip/bin/pip wheel --verbose --no-deps --wheel-dir /dist /src


FROM ${PYTHON_IMAGE} AS teacher
RUN --mount=type=bind,from=wheel,source=/dist,target=/dist \
    --mount=type=cache,id=lossd-pip,target=/root/.cache/pip \
    python3 -m venv /opt/lossd && /opt/lossd/bin/pip install --quiet "$(ls /dist/*.whl)[teacher]"
RUN useradd --uid 10001 --user-group --home-dir /tmp lossd && install -d -o lossd -g lossd /cache
# GKE mounts the driver at /usr/local/nvidia, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64
ENV PATH=/opt/lossd/bin:$PATH:/usr/local/nvidia/bin HF_HOME=/cache PYTHONUNBUFFERED=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
ENTRYPOINT ["lossd", "teacher"]


FROM ${VLLM_IMAGE} AS teacher-vllm
USER root
RUN --mount=type=bind,from=wheel,source=/dist,target=/dist \
    --mount=type=cache,id=lossd-pip,target=/root/.cache/pip \
    python3 -m pip install --quiet "$(ls /dist/*.whl)[teacher]"
RUN useradd --uid 10001 --user-group --home-dir /tmp lossd && install -d -o lossd -g lossd /cache
ENV LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64
ENV PATH=$PATH:/usr/local/nvidia/bin HF_HOME=/cache XDG_CACHE_HOME=/cache/xdg PYTHONUNBUFFERED=1
USER 10001:10001
ENTRYPOINT ["lossd", "teacher", "--engine=vllm"]


FROM ${BUILD_IMAGE} AS toolchain
RUN apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --no-install-recommends ca-certificates python3-pip >/dev/null
WORKDIR /src
COPY environment.yml ./
COPY scripts/setup.sh scripts/get_micromamba.py scripts/
ENV only_to_build=1
RUN bash -euo pipefail -c 'source scripts/setup.sh; need_cpp_env'


FROM toolchain AS build
COPY CMakeLists.txt VERSION ./
COPY cmake cmake
COPY proto proto
COPY client/cpp client/cpp
COPY kernels kernels
COPY server server
COPY scripts/bundle.sh scripts/licenses.py scripts/
RUN --mount=type=cache,id=lossd-ccache,target=/ccache CCACHE_DIR=/ccache \
    bash -euo pipefail -c 'source scripts/setup.sh; \
      build build lossd-server -DLOSSD_BUILD_TESTS=OFF; \
      scripts/bundle.sh /opt/lossd build/bin/lossd-server; \
      python3 scripts/licenses.py /opt/lossd/licenses build bin/lossd-server'


FROM ${RUNTIME_IMAGE} AS server
COPY --from=build /opt/lossd /opt/lossd
# For GKE, as above. Not all of NVIDIA's images have it.
ENV LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64
ENV PATH=/opt/lossd/bin:$PATH:/usr/local/nvidia/bin
USER 10001:10001
# Fails here, and not in the cluster, if RUNTIME_IMAGE's glibc is too old.
RUN lossd-server --version
EXPOSE 50551 50552
# On these addresses the server also needs --tenants_file, --tls_client_ca or
# --allow_unauthenticated.
ENTRYPOINT ["lossd-server", "--listen=0.0.0.0:50551", "--metrics_listen=0.0.0.0:50552"]
