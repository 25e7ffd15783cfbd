# One image for the API, the Ray head and the workers. Build it from the repository's root.
FROM python:3.14-slim AS build
# The CPU build of torch by default; deploy/compose.gpu.yml asks for a CUDA one.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
# If set, it replaces the version in constraints.txt, as for a GPU that newer builds have dropped.
ARG TORCH_VERSION=
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/opt/constraints.txt
COPY constraints.txt /opt/
RUN if [ -n "$TORCH_VERSION" ]; then sed -i "s/^torch==.*/torch==$TORCH_VERSION/" /opt/constraints.txt; fi
RUN python -m venv /opt/kenian && /opt/kenian/bin/pip install torch --index-url "$TORCH_INDEX"
COPY . /src
RUN /opt/kenian/bin/pip install "/src[hub,postgres]"

FROM python:3.14-slim
# Triton compiles a small C launcher when it first runs a kernel, and KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 kenian \
    && install -d -o kenian -g kenian /var/lib/kenian
COPY --from=build /opt/kenian /opt/kenian
# KubeRay starts Ray from a login shell, in which Debian resets the PATH.
RUN echo 'export PATH=/opt/kenian/bin:$PATH' > /etc/profile.d/kenian.sh
USER 1000
WORKDIR /home/kenian
# Without this file Ray asks the clouds' metadata addresses who hosts it.
RUN echo '{}' > ray_bootstrap_config.yaml
# Images that are built on different days may differ in Python's patch version.
ENV PATH=/opt/kenian/bin:$PATH \
    KENIAN_HOME=/var/lib/kenian \
    HF_HOME=/var/lib/kenian/hub \
    NUMBA_CACHE_DIR=/var/lib/kenian/numba \
    RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled \
    RAY_GRAFANA_HOST=DISABLED
EXPOSE 8000
CMD ["kenian", "serve", "--host", "0.0.0.0"]
