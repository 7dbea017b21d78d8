# A one-OSD Ceph cluster, two gateways and the command line, to try things out on one Linux machine: see docs/deploy.md.
# No port is published, but anybody on the machine can manage the gateways.

x-gateway: &gateway
  image: localhost/nvmeof-gateway:${NVMEOF_LAB:-default}
  build: {context: ., target: gateway}
  # Ceph writes the keyring once its pool is ready.
  entrypoint: [sh, -c, "until [ -f /etc/ceph/keyring ]; do sleep 1; done; exec python3 -m control"]
  depends_on: [ceph]
  init: true
  restart: on-failure
  stop_grace_period: 30s
  cap_add: [SYS_NICE]

services:
  ceph:
    image: localhost/nvmeof-compose-ceph:${NVMEOF_LAB:-default}
    build: {context: ., target: compose-ceph}
    init: true
    # BlueStore calls io_pgetevents, which Podman's default profile refuses.
    security_opt: [seccomp=unconfined]
    volumes:
      - ceph:/var/lib/ceph
      - client:/client
    networks:
      storage: {ipv4_address: 203.0.113.2}

  gw1:
    <<: *gateway
    hostname: gw1
    volumes:
      - client:/etc/ceph:ro
      - ./deploy/compose/gw1.conf:/src/ceph-nvmeof.conf:ro,z
    networks:
      storage: {ipv4_address: 203.0.113.11}

  gw2:
    <<: *gateway
    hostname: gw2
    volumes:
      - client:/etc/ceph:ro
      - ./deploy/compose/gw2.conf:/src/ceph-nvmeof.conf:ro,z
    networks:
      storage: {ipv4_address: 203.0.113.12}

  cli:
    image: localhost/nvmeof-cli:${NVMEOF_LAB:-default}
    build: {context: ., target: cli}
    profiles: [cli]
    environment:
      CEPH_NVMEOF_SERVER_ADDRESS: 203.0.113.11
    networks:
      storage: {ipv4_address: 203.0.113.20}

volumes:
  ceph:
  client:

networks:
  storage:
    ipam:
      config:
        - subnet: 203.0.113.0/24
          gateway: 203.0.113.1
