ARG BASE=debian:forky

FROM ${BASE} AS base
COPY deploy/image/apt-install /usr/local/sbin/
RUN printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d && chmod +x /usr/sbin/policy-rc.d

FROM base AS source
RUN apt-install xz-utils
COPY deploy/image/fetch-source /usr/local/sbin/
RUN --mount=type=bind,source=deploy/image/source,target=/supplied fetch-source

FROM base AS compiler
RUN apt-install build-essential meson ninja-build nasm autoconf automake libtool pkgconf patchelf help2man \
    python3-pyelftools python3-jinja2 python3-tabulate python3-yaml python3-setuptools uuid-dev \
    librbd-dev librados-dev libnuma-dev libssl-dev libaio-dev libncurses-dev libjson-c-dev libcmocka-dev \
    liburing-dev libibverbs-dev librdmacm-dev libmimalloc-dev

# Unpatched, so that it is both the benchmark's peer and a layer that our edits leave alone.
FROM compiler AS spdk-stock
COPY --from=source /source/spdk /spdk
WORKDIR /spdk
RUN ./configure --with-rbd --with-rdma --with-uring --with-crypto --with-vfio-user --disable-tests \
    --disable-unit-tests --disable-examples --without-nvme-cuse --target-arch=x86-64-v2 \
    && make -j"$(nproc)"
