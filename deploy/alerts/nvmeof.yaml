# What Ceph's own NVMeoF alerts do not cover. `nvmeof-cli status` gives the reason for each degraded object.
groups:
  - name: nvmeof-gateway
    rules:
      - alert: NVMeoFGatewayUnreachable
        expr: up{job="nvmeof"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The gateway on {{ $labels.instance }} does not answer"

      - alert: NVMeoFTargetFailing
        expr: ceph_nvmeof_degraded{kind="gateway"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Gateway {{ $labels.object }} runs, but its target does not work"

      - alert: NVMeoFNamespaceNotServed
        expr: sum by (cluster, bdev_name) (ceph_nvmeof_bdev_serving) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No gateway serves {{ $labels.bdev_name }}, so its hosts' I/O waits"

      - alert: NVMeoFNamespaceBroken
        expr: ceph_nvmeof_degraded{kind="namespace"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The gateway on {{ $labels.instance }} cannot open namespace {{ $labels.object }}"

      - alert: NVMeoFFailoverStuck
        expr: max by (cluster, object) (ceph_nvmeof_degraded{kind="fence"}) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A failover waits for Ceph's monitors to blocklist a gateway"

      - alert: NVMeoFConfigurationNotApplied
        expr: ceph_nvmeof_degraded{kind=~"subsystem|listener|host|discovery|record"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "On {{ $labels.instance }}, {{ $labels.kind }} {{ $labels.object }} does not work"

      - alert: NVMeoFSwapUnfinished
        expr: ceph_nvmeof_degraded{kind="group", object="upstream"} == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The gateway on {{ $labels.instance }} has stood by for an hour beside an upstream gateway"

      # Ceph's alerts use the mean, which hides stalls.
      - alert: NVMeoFHighTailLatency
        expr: histogram_quantile(0.99, rate(ceph_nvmeof_bdev_latency_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One {{ $labels.operation }} in a hundred on {{ $labels.bdev_name }} takes over 250 ms in Ceph"

      - alert: NVMeoFDirectPathUnused
        expr: >-
          rate(ceph_nvmeof_bdev_ios_total{path="librbd"}[15m]) > 1000
          and ignoring (path) rate(ceph_nvmeof_bdev_ios_total{path="direct"}[15m]) == 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.bdev_name }} is busy, and all of its I/O takes the slower path through librbd"
