# Build from the repository's root: docker build -f infra/Dockerfile -t foredraft .
FROM vllm/vllm-openai-rocm:v0.35.0

# KubeRay's own probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends make wget && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/foredraft
COPY . .

# The image's ROCm builds are held where they are, so pip fails where it would swap in a CUDA build.
RUN held() { python3 -m pip list --format=freeze | grep -iE '^(vllm|torch|triton|pytorch-triton|amd-aiter|numpy|transformers)[^=]*=='; } \
    && held > /tmp/held.txt \
    && python3 -m pip install --no-cache-dir -c /tmp/held.txt . pytest \
    && held | diff /tmp/held.txt -

ENV RAY_USAGE_STATS_ENABLED=0 VLLM_NO_USAGE_STATS=1
WORKDIR /srv
ENTRYPOINT []
CMD ["bash"]
