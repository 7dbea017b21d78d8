# One group on x86 and Arm hosts. cephadm has one gateway image for the cluster, so that must be a multi-arch tag.
# By default cephadm pins a tag to the digest that one host pulled, which other architectures cannot run. So first:
#   ceph config set mgr mgr/cephadm/use_repo_digest false
#   ceph config set mgr mgr/cephadm/container_image_nvmeof REGISTRY/nvmeof-gateway:TAG
service_type: nvmeof
service_id: rbd.group1
placement:
  hosts:
    - x86-host
    - arm-host
spec:
  pool: rbd
  group: group1
  # cephadm counts huge pages, not bytes: its 4096 are 2 TiB on an Arm kernel with 64 KiB pages. Use none.
  spdk_mem_size: 4096
