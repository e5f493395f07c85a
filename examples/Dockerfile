# vLLM, vllm-router and kvferry, for kubernetes.yaml. Build it in the repository's root:
#
#   docker build -f examples/Dockerfile -t vllm-with-kvferry .
ARG VLLM_VERSION=0.36.0

# Debian 11's C library is older than that of vLLM's image, so the wheel runs there.
FROM rust:1.95-bullseye AS wheel
RUN apt-get update && apt-get install -y --no-install-recommends python3-pip && pip3 install maturin
COPY . /source
RUN cd /source && maturin build --release --out /wheels

FROM vllm/vllm-openai:v${VLLM_VERSION}
RUN --mount=from=wheel,source=/wheels,target=/wheels pip install --no-cache-dir /wheels/*.whl vllm-router==0.1.17
ENTRYPOINT []
