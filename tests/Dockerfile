# Stages for the lab, the linters and the tests. They build on those of the main Dockerfile, so build them with
# `deploy/lab build STAGE`, which reads both files.

FROM runtime AS lab-packages
RUN apt-install ceph-mon ceph-mgr ceph-osd ceph-common qemu-system-x86 qemu-guest-agent nvme-cli fio ktls-utils \
    nvme-stas dbus udev python3-pykmip python3-venv busybox kmod cpio xz-utils iproute2 nftables procps e2fsprogs \
    xfsprogs openssl jq libtcmalloc-minimal4t64 libncurses6 linux-perf gdb strace make

FROM gateway-env AS dev-env
COPY deploy/image/locks/dev.txt /tmp/
RUN --mount=type=secret,id=ca pip-install /opt/nvmeof -r /tmp/dev.txt

FROM pip AS upstream
COPY deploy/image/locks/upstream.txt /tmp/
RUN --mount=type=secret,id=ca pip-install /opt/upstream -r /tmp/upstream.txt
COPY --from=source /source/control /opt/upstream/src/control
COPY --from=source /source/spdk/python/spdk /opt/upstream/src/spdk
COPY deploy/image/prepare-upstream /usr/local/sbin/
RUN prepare-upstream

FROM lab-packages AS lab-tools
COPY deploy/image/guest/ /usr/local/lib/guest/
RUN /usr/local/lib/guest/install-kernel
COPY --from=spdk-stock /spdk/build/bin/nvmf_tgt /opt/stock/
COPY --from=spdk-stock /spdk/build/bin/spdk_nvme_perf /spdk/build/bin/spdk_nvme_identify /usr/local/bin/
COPY --from=upstream /opt/upstream /opt/upstream
RUN ln -s /opt/upstream/bin/upstream-* /usr/local/bin/ && ln -s /bin/true /usr/bin/ceph-nvmeof-monitor-client
ENV PATH=/opt/nvmeof/bin:$PATH
WORKDIR /src

FROM spdk-stock AS initiator
COPY perf/spread/ /spread/
RUN make -s -C /spread && strip -o /usr/local/bin/nvme_spread /spread/nvme_spread

FROM lab-tools AS lab-base
RUN apt-install mount
COPY --from=initiator /usr/local/bin/nvme_spread /usr/local/bin/
COPY --from=dev-env /opt/nvmeof /opt/nvmeof

FROM lab-base AS lab
COPY --from=package /package /opt/nvmeof

FROM dev-env AS lint
RUN apt-install clang-format shellcheck
ENV PATH=/opt/nvmeof/bin:$PATH

# For tests of the direct path. A sanitizer's finding ends the program.
FROM spdk AS spdk-sanitized
# Of SPDK, only what parses a TCP host's input: all of it would take many minutes.
RUN --mount=type=cache,target=/ccache cd lib/nvmf && rm auth.o ctrlr*.o nvmf.o subsystem.o tcp.o transport.o \
    && CFLAGS=-fsanitize=address,undefined make -s -j"$(nproc)"

FROM spdk-sanitized AS target-sanitized
WORKDIR /src
COPY spdk/ spdk/
RUN --mount=type=cache,target=/ccache make -s -j"$(nproc)" -C spdk -f tests/Makefile SANITIZE=address,undefined \
    && cp spdk/build/nvmf_tgt /usr/local/bin/

FROM spdk AS target-thread-sanitized
WORKDIR /src
COPY spdk/ spdk/
RUN --mount=type=cache,target=/ccache make -s -j"$(nproc)" -C spdk -f tests/Makefile SANITIZE=thread \
    && cp spdk/build/nvmf_tgt /usr/local/bin/

FROM gateway-base AS sanitizers
RUN apt-install libasan8 libubsan1 libtsan2
ENV UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1

FROM sanitizers AS gateway-sanitized
COPY --from=target-sanitized /usr/local/bin/nvmf_tgt /usr/local/bin/
COPY --from=package /package /opt/nvmeof

FROM sanitizers AS gateway-thread-sanitized
COPY --from=target-thread-sanitized /usr/local/bin/nvmf_tgt /usr/local/bin/
COPY --from=package /package /opt/nvmeof

# The C tests that need no lab. They use no part of SPDK that our patches change.
FROM spdk-tools AS clang
RUN apt-install clang libclang-rt-dev llvm

FROM ceph-shim-tools AS maps-test
COPY --from=ceph-headers /source /ceph
COPY spdk/ceph/compile spdk/ceph/*.h spdk/tests/maps_test.cc /shim/
RUN /shim/compile /ceph /tmp/test.o /shim/maps_test.cc && private=/usr/lib/$(g++ -print-multiarch)/ceph \
    && g++ -o /opt/maps_test /tmp/test.o -lcmocka -lrados "$private/libceph-common.so.2" -Wl,-rpath,"$private"

FROM clang AS c-tests
COPY --from=maps-test /opt/maps_test /opt/tests/
WORKDIR /src
COPY spdk/ spdk/
ENV UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1
RUN --mount=type=cache,target=/ccache make -s -j"$(nproc)" -C spdk -f tests/Makefile CC=clang BUILD=/opt/tests \
    SANITIZE=address,undefined,fuzzer-no-link unit-tests /opt/tests/link_fuzz /opt/tests/copy_fuzz \
    && make -s -C spdk -f tests/Makefile BUILD=/opt/thread-tests SANITIZE=thread /opt/thread-tests/order_test

# Ceph 18, with those of its dependencies from trixie that forky cannot satisfy.
FROM base AS ceph-trixie
# The package would make a locked account, and then fail to unlock it with forky's usermod.
RUN apt-install passwd && useradd --system --user-group --password '*' ceph
RUN mirror=$(apt-update && apt-get indextargets --format '$(REPO_URI)' | grep -v security | head -n 1) \
    && echo "deb $mirror trixie main" >/etc/apt/sources.list.d/trixie.list \
    && OTHER_CEPH=yes apt-install --no-strict-pinning ceph-mon/trixie ceph-osd/trixie ceph-common/trixie

# For `make test-cephadm`: Ceph's own image, a host for cephadm to manage, and upstream's gateway image.
FROM source AS cephadm-source
RUN --mount=type=bind,source=deploy/image/source,target=/supplied rm -r /source \
    && sed "s|--wildcards .*|--wildcards '*/src/pybind/mgr/nvmeof'|" /usr/local/sbin/fetch-source | sh

FROM runtime AS cephadm-packages
RUN apt-install ceph-mon ceph-mgr ceph-osd ceph-volume ceph-common ceph-mgr-cephadm ceph-mgr-dashboard cephadm lvm2 \
    openssh-client procps iproute2 udev hostname mount ca-certificates python3-grpcio python3-protobuf python3-xmltodict

# Debian leaves out the manager's nvmeof module, and its cephadm module needs the fork that Python 3.14 no longer picks.
FROM cephadm-packages AS cephadm-ceph
COPY --from=cephadm-source /source/nvmeof /usr/share/ceph/mgr/nvmeof
RUN sed -i 's/multiprocessing.pool.ThreadPool(10)/multiprocessing.set_start_method("fork", force=True) or &/' \
    /usr/share/ceph/mgr/cephadm/module.py

FROM cephadm-packages AS cephadm-host-packages
RUN apt-install openssh-server systemd systemd-sysv dbus podman crun catatonit chrony

FROM cephadm-host-packages AS cephadm-host
COPY tests/cephadm/image/ /usr/local/lib/host/
RUN /usr/local/lib/host/prepare-host
STOPSIGNAL SIGRTMIN+3
CMD ["/usr/local/lib/host/boot"]

FROM runtime AS cephadm-upstream-packages
RUN apt-install python3-pykmip libncurses6 procps iproute2

FROM cephadm-upstream-packages AS cephadm-upstream
COPY --from=spdk-stock /spdk/build/bin/nvmf_tgt /usr/local/bin/
COPY --from=upstream /opt/upstream /opt/upstream
COPY --from=beacon /usr/local/bin/nvmeof-beacon /usr/local/bin/
COPY tests/cephadm/monitor-client /usr/bin/ceph-nvmeof-monitor-client
WORKDIR /src
ENTRYPOINT ["/opt/upstream/bin/upstream-gateway", "-c", "/src/ceph-nvmeof.conf"]

FROM base AS pip-user
RUN apt-install python3-venv git ca-certificates

# The package as a user installs it, from a wheel and from a git URL, where there is no Ceph, no checkout and no lock.
FROM pip-user AS pip-installs
COPY pyproject.toml README.m[d] LICENSE *.py /src/
COPY control/ /src/control/
RUN --mount=type=secret,id=ca set -e; [ ! -s /run/secrets/ca ] || export PIP_CERT=/run/secrets/ca; \
    git -C /src init -q; git -C /src add .; git -C /src -c user.name=test -c user.email=test@localhost commit -qm test; \
    python3 -m venv /opt/from-git; /opt/from-git/bin/pip install -q git+file:///src; \
    python3 -m venv /opt/from-wheel; /opt/from-wheel/bin/pip wheel -q --no-deps -w /tmp /src; rm -r /src; \
    /opt/from-wheel/bin/pip install -q /tmp/*.whl

# The test runs it on the machine, whose own may be too old for fixed addresses.
FROM pip AS podman-compose
COPY deploy/image/locks/podman-compose.txt /tmp/
RUN --mount=type=secret,id=ca pip-install /opt/scratch --target /podman-compose -r /tmp/podman-compose.txt

FROM base AS promtool
RUN apt-install promtool

FROM lab-tools AS hypervisor-packages
RUN apt-install libvirt-daemon libvirt-daemon-driver-qemu libvirt-clients syslinux syslinux-common mtools dosfstools fdisk

# libvirt, and a disk image for guests that boot from a SmartNIC's volume.
FROM hypervisor-packages AS hypervisor
COPY tests/hypervisor/ /usr/local/lib/hypervisor/
RUN /usr/local/lib/hypervisor/make-golden-image /golden.img

# A test copies it to where the guest can see it.
FROM pip AS os-brick
COPY deploy/image/locks/os-brick.txt /tmp/
RUN --mount=type=secret,id=ca pip-install /opt/scratch --target /os-brick -r /tmp/os-brick.txt
