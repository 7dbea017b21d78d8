# Gateways whose management port admits only holders of the client key. It is incomplete without the keys:
#   deploy/cephadm/add-keys keys/ 192.0.2.20 192.0.2.21 <deploy/cephadm/mtls.yaml | ceph orch apply -i -
service_type: nvmeof
service_id: rbd.group1
placement:
  # ceph orch host label add HOST nvmeof
  label: nvmeof
spec:
  # Where the group's configuration is stored. Images may be in any pool.
  pool: rbd
  group: group1
  enable_auth: true
