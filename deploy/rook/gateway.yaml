# A group of two gateways under Rook: see docs/deploy.md. kubectl apply -f gateway.yaml
apiVersion: ceph.rook.io/v1
kind: CephBlockPool
metadata:
  name: builtin-nvmeof
  namespace: rook-ceph
spec:
  # The group's configuration. The volumes go in pools of their own.
  name: .nvmeof
  failureDomain: host
  replicated:
    size: 3
---
apiVersion: ceph.rook.io/v1
kind: CephNVMeOFGateway
metadata:
  name: nvmeof
  namespace: rook-ceph
spec:
  image: REGISTRY/NAMESPACE/nvmeof-gateway:2
  # If your Rook's resource has the field `pool`, add: pool: .nvmeof
  group: group-a
  instances: 2
  hostNetwork: false
  # Leave the liveness probe off: nothing listens on port 4420 until the first volume is made.
  nvmeofConfig:
    gateway:
      # ceph-csi calls from a pod, without TLS, and is refused unless its address is here. Give the cluster's pod
      # network, and the nodes' network too if kube-proxy masquerades or the plugin has host networking.
      # This admits every pod, so keep a NetworkPolicy on port 5500 that admits only ceph-csi and the gateways.
      allowed_clients: 10.244.0.0/16
      # Rook makes no encryption key, so hosts' DH-HMAC-CHAP and TLS keys are refused. This stores them in clear text.
      # enable_key_encryption: "False"
