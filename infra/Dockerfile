# Build from the repository's root: docker build -f infra/Dockerfile -t foredraft .
FROM vllm/vllm-openai-rocm:v0.35.0

# KubeRay's own probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends make wget && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/foredraft

# The image's packages stay as they are, but for any that REPLACE names. New ones follow constraints.txt.
ARG REPLACE=""
COPY pyproject.toml constraints.txt training.txt ./
COPY infra/install_in_image.py infra/
RUN python3 infra/install_in_image.py . --also pytest --replace $REPLACE && rm -rf /root/.cache/pip
# Training's packages go into a folder that only a trainer imports from.
RUN python3 -m pip install --no-cache-dir --no-deps -r training.txt \
    --target "$(python3 -c 'import sys; print(sys.prefix)')/foredraft-training"
# Else each new pod compiles whatever the image has no bytecode for. Some packages hold files that do not compile.
RUN python3 -m compileall -qq -j 0 $(python3 -c "import site; print(*site.getsitepackages())") || true

COPY . .
RUN python3 -m pip install --no-cache-dir --no-deps .

ENV RAY_USAGE_STATS_ENABLED=0 VLLM_NO_USAGE_STATS=1
# Mount a folder of the node on /root/.cache. vLLM's caches and the checkpoints are there by default.
ENV TRITON_CACHE_DIR=/root/.cache/triton \
    TORCHINDUCTOR_CACHE_DIR=/root/.cache/torchinductor \
    NUMBA_CACHE_DIR=/root/.cache/numba
WORKDIR /srv
ENTRYPOINT []
CMD ["bash"]
