# Settings that cephadm's template lacks. The cluster stores the spec, so they survive a redeploy and reach new hosts.
# After a change: ceph orch apply -i tuned.yaml && ceph orch redeploy nvmeof.rbd.group1
service_type: nvmeof
service_id: rbd.group1
placement:
  label: nvmeof
# The gateway reads every *.conf in this folder after cephadm's own file. Any key of docs/configuration.md may be here.
custom_configs:
  - mount_path: /src/ceph-nvmeof.conf.d/tuning.conf
    content: |
      [spdk]
      # The CPUs for Ceph's client threads. Reactors take the others.
      librbd_core_mask = [1]
      # Ceph options for the clients that carry I/O.
      ceph_client_options = {"ms_async_op_threads": 2}
spec:
  pool: rbd
  group: group1
  # MiB of ordinary memory. Without this, cephadm reserves 8 GiB of huge pages on each host.
  spdk_mem_size: 4096
