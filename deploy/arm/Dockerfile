# Stages that deploy/labkit/arm.py adds to those of the main Dockerfile.

FROM base AS arm-compiler
RUN dpkg --add-architecture arm64 && apt-install build-essential crossbuild-essential-arm64 meson ninja-build \
    autoconf automake libtool pkgconf patchelf patch ccache python3-pyelftools python3-jinja2 python3-tabulate \
    python3-yaml python3-setuptools libboost-dev:arm64 pkgconf:arm64 uuid-dev:arm64 librbd-dev:arm64 \
    librados-dev:arm64 libnuma-dev:arm64 libssl-dev:arm64 libaio-dev:arm64 libncurses-dev:arm64 libjson-c-dev:arm64 \
    libcmocka-dev:arm64 liburing-dev:arm64 libibverbs-dev:arm64 librdmacm-dev:arm64 libmimalloc-dev:arm64

FROM arm-compiler AS arm-spdk-stock
COPY --from=source /source/spdk /spdk
COPY deploy/arm/toolchain /usr/local/sbin/
RUN toolchain ${SOC}
ENV CCACHE_DIR=/ccache CCACHE_MAXSIZE=2G
WORKDIR /spdk
# SPDK refuses to cross-build DPDK when it knows of a prefix; the toolchain's meson does that for it.
RUN --mount=type=cache,target=/ccache export PATH=/cross/meson:/usr/lib/ccache:$PATH \
    && CC=aarch64-linux-gnu-gcc CXX=aarch64-linux-gnu-g++ ./configure --cross-prefix=aarch64-linux-gnu \
        --with-rdma --with-uring --with-crypto --with-vfio-user --disable-tests --disable-unit-tests \
        --disable-examples --disable-apps --without-nvme-cuse --target-arch="$(cat /cross/march)" \
    && sed -i /^CONFIG_CROSS_PREFIX/d mk/config.mk \
    && make -j"$(nproc)"

# Takes the place of the native compiler, so that the main Dockerfile's own instructions build for arm64.
FROM arm-spdk-stock AS arm-tools
ENV PATH=/cross/bin:/cross/meson:/usr/lib/ccache:$PATH
