# The images that ship are the stages gateway, cli and nic. Stages for the lab and the tests are in tests/Dockerfile.
ARG BASE=debian:forky
ARG VERSION=2.0.0

FROM ${BASE} AS base
COPY deploy/image/apt-* deploy/image/check-ceph deploy/image/pinned-versions /usr/local/sbin/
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

# The same tarball, unpacked for Ceph's internal headers and the option tables that they are generated from.
FROM source AS ceph-headers
RUN --mount=type=bind,source=deploy/image/source,target=/supplied rm -r /source \
    && sed "s|--strip-components=4 .*|--strip-components=2 --exclude='*/nvmeof/gateway' --wildcards \
        '*/src/*.h' '*/src/*.hpp' '*/src/common/options/*'|" /usr/local/sbin/fetch-source | sh

FROM compiler AS ceph-shim-tools
RUN apt-install libboost-dev

FROM ceph-shim-tools AS ceph-shim
COPY --from=ceph-headers /source /ceph
COPY spdk/ceph/compile spdk/ceph/*.h spdk/ceph/session.cc /shim/
RUN mkdir /opt/ceph-shim && /shim/compile /ceph /opt/ceph-shim/session.o

FROM spdk-stock AS spdk-tools
RUN apt-install ccache patch
ENV PATH=/usr/lib/ccache:$PATH CCACHE_DIR=/ccache CCACHE_MAXSIZE=2G

FROM spdk-tools AS spdk
COPY spdk/patches/ /patches/
RUN --mount=type=cache,target=/ccache set -e; for patch in /patches/*.patch; do patch -p1 -i "$patch"; done; \
    make -s -j"$(nproc)" -C lib; make -s -j"$(nproc)" -C module
COPY --from=ceph-shim /opt/ceph-shim /opt/ceph-shim

FROM spdk AS target
WORKDIR /src
COPY spdk/ spdk/
RUN --mount=type=cache,target=/ccache make -s -j"$(nproc)" -C spdk SPDK_DIR=/spdk \
    && strip --strip-debug -o /usr/local/bin/nvmf_tgt spdk/build/nvmf_tgt

FROM target AS nic-target
RUN --mount=type=cache,target=/ccache make -s -j"$(nproc)" -C spdk -f nic/Makefile SPDK_DIR=/spdk nic \
    && strip --strip-debug -o /usr/local/bin/nic_tgt spdk/build/nic_tgt

FROM ceph-shim-tools AS beacon
COPY --from=ceph-headers /source /ceph
COPY spdk/ceph/compile* spdk/ceph/acconfig.h spdk/ceph/ceph_release.h spdk/ceph/beacon.cc /beacon/
RUN /beacon/compile-beacon /ceph /usr/local/bin/nvmeof-beacon

# The libraries that the target links, and Ceph's Python bindings.
FROM base AS runtime
RUN apt-install python3 python3-rados python3-rbd librbd1 librados2 libnuma1 libaio1t64 libjson-c5 liburing2 \
    libibverbs1 ibverbs-providers librdmacm1t64 libmimalloc3 libuuid1

# pip lives apart, so that the environments it fills hold only what the product needs.
FROM runtime AS pip
RUN apt-install python3-venv ca-certificates && python3 -m venv /opt/pip
COPY deploy/image/pip-install /usr/local/sbin/

FROM pip AS build-env
COPY deploy/image/locks/build.txt /tmp/
RUN --mount=type=secret,id=ca pip-install /opt/nvmeof -r /tmp/build.txt

FROM pip AS cli-env
COPY deploy/image/locks/cli.txt /tmp/
RUN --mount=type=secret,id=ca pip-install /opt/nvmeof -r /tmp/cli.txt

FROM cli-env AS gateway-env
COPY deploy/image/locks/gateway.txt /tmp/
RUN --mount=type=secret,id=ca pip-install /opt/nvmeof -r /tmp/gateway.txt

FROM build-env AS package
WORKDIR /src
COPY pyproject.toml README.m[d] *.py ./
COPY control/ control/
RUN pip-install /opt/nvmeof --no-build-isolation --no-deps --no-warn-script-location --prefix /package .

FROM base AS cli-base
RUN apt-install python3
COPY --from=cli-env /opt/nvmeof /opt/nvmeof
ENV PATH=/opt/nvmeof/bin:$PATH
ENTRYPOINT ["nvmeof-cli"]

FROM cli-base AS cli
ARG VERSION
LABEL org.opencontainers.image.version=${VERSION} org.opencontainers.image.licenses=LGPL-2.1-or-later
COPY LICENSE NOTICE /usr/share/doc/ceph-nvmeof/
COPY --from=package /package /opt/nvmeof

# The one-container Ceph cluster of docker-compose.yaml.
FROM runtime AS compose-packages
RUN apt-install ceph-mon ceph-mgr ceph-osd ceph-common openssl

FROM compose-packages AS compose-ceph
COPY deploy/compose/run-ceph /usr/local/bin/
CMD ["run-ceph"]

FROM runtime AS gateway-base
# SPDK does not start without the configuration file that this package holds.
RUN apt-install openssl
COPY --from=gateway-env /opt/nvmeof /opt/nvmeof
LABEL io.ceph.version=1.8.2
ENV PATH=/opt/nvmeof/bin:$PATH
WORKDIR /src
ENTRYPOINT ["python3", "-m", "control"]
CMD ["-c", "/src/ceph-nvmeof.conf"]

# What NOTICE says that the target is linked with.
FROM source AS notices
COPY LICENSE NOTICE /notices/
RUN cd /source && cp -r --parents spdk/LICENSE spdk/licenses spdk/dpdk/license spdk/isa-l/LICENSE \
    spdk/isa-l-crypto/LICENSE spdk/intel-ipsec-mb/LICENSE spdk/libvfio-user/LICENSE /notices/

FROM gateway-base AS nic
ARG VERSION
LABEL org.opencontainers.image.version=${VERSION} org.opencontainers.image.licenses=LGPL-2.1-or-later
COPY --from=notices /notices /usr/share/doc/ceph-nvmeof
COPY --from=nic-target /usr/local/bin/nic_tgt /usr/local/bin/
COPY --from=package /package /opt/nvmeof
ENTRYPOINT ["nvmeof-nic"]
CMD []

FROM gateway-base AS gateway
ARG VERSION
LABEL org.opencontainers.image.version=${VERSION} org.opencontainers.image.licenses=LGPL-2.1-or-later
COPY --from=notices /notices /usr/share/doc/ceph-nvmeof
COPY --from=beacon /usr/local/bin/nvmeof-beacon /usr/local/bin/
COPY --from=target /usr/local/bin/nvmf_tgt /usr/local/bin/
COPY --from=package /package /opt/nvmeof
