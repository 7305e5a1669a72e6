# The image of the Flyte and Kubeflow examples. From the repository's root:
#
#   docker build -f examples/docker/Dockerfile -t millrace .

# The wheel brings libtorch, CUDA and NCCL. The programs find them by the path that they had in the
# build, so both stages below start from this one.
FROM python:3.11-slim-bookworm AS base
RUN pip install --no-cache-dir torch==2.11.0

FROM base AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends cmake g++ ninja-build \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir nvidia-cuda-crt==13.0.88
WORKDIR /src
COPY . .
# CMake fetches the small libraries, and links them statically.
RUN cmake -S . -B build -G Ninja -DMILLRACE_CUDA=ON \
    -DMILLRACE_BUILD_EXAMPLES=OFF -DMILLRACE_BUILD_BENCHMARKS=OFF -DMILLRACE_BUILD_TESTS=OFF
# Each compiler can take 3 GB.
ARG JOBS=2
RUN cmake --build build -j "$JOBS" && cmake --install build --strip --prefix /opt/millrace

FROM base
# Only --download loads libcurl.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libcurl4 \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir flytekit==1.16.31
COPY --from=build /opt/millrace/bin/ /usr/local/bin/
COPY --from=build /opt/millrace/lib/millrace/ /usr/local/lib/millrace/
COPY --from=build /opt/millrace/share/millrace/ /usr/local/share/millrace/
# A library that is missing fails the build here, not the first job.
RUN millrace-train --help > /dev/null && useradd --create-home --uid 1000 millrace
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the host's driver here, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 1000
WORKDIR /home/millrace
CMD ["millrace-train", "--help"]
