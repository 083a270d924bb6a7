# The device image, for amd64 and arm64: run, profile and inspect, without PyTorch.
#   docker build -f docker/Dockerfile -t edge-tta .
# The workstation image adds export and eval, on PyTorch's CPU build:
#   docker build -f docker/Dockerfile --target export -t edge-tta-export .

# ONNX Runtime, which export needs, has no build for a later Python.
FROM python:3.14-slim AS base
RUN apt-get update \
    && apt-get install -y --no-install-recommends libstdc++6 tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --groups video --create-home edge-tta \
    && install -d -o edge-tta /data
ENV PATH=/opt/edge-tta/bin:$PATH
WORKDIR /data
ENTRYPOINT ["tini", "--", "edge-tta"]
CMD ["--help"]

FROM base AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
COPY . /source
RUN python3 -m venv /opt/edge-tta && pip install --no-cache-dir "/source[mqtt,serve]"

FROM build AS build-export
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" torch torchvision \
    && pip install --no-cache-dir "/source[export]"

FROM base AS export
COPY --from=build-export /opt/edge-tta /opt/edge-tta
# Models are downloaded into the mounted folder, where any user can write them and the next export finds them.
ENV HF_HOME=/data/.cache/huggingface TORCH_HOME=/data/.cache/torch USER=edge-tta
USER 10001

FROM build AS build-device
RUN pip uninstall -y pip

FROM base AS device
COPY --from=build-device /opt/edge-tta /opt/edge-tta
USER 10001
