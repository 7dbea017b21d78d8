# Lets more machines manage the group without mTLS. The gateways, monitors and managers always may.
# After a change: ceph orch apply -i allowed-clients.yaml, then ceph orch daemon redeploy NAME for one gateway at a time.
service_type: nvmeof
service_id: rbd.group1
placement:
  label: nvmeof
custom_configs:
  - mount_path: /src/ceph-nvmeof.conf.d/clients.conf
    content: |
      [gateway]
      allowed_clients = 192.0.2.7, 2001:db8:7::/64
spec:
  pool: rbd
  group: group1
