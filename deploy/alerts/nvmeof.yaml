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
        expr: ceph_nvmeof_degraded{kind=~"gateway|target"} == 1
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

      - alert: NVMeoFIOStuck
        expr: max by (cluster, object) (ceph_nvmeof_degraded{kind="stuck"}) == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "I/O to namespace {{ $labels.object }} is stuck; `nvmeof-cli status` names the OSD"

      - alert: NVMeoFIOFailing
        expr: max by (cluster, object) (max_over_time(ceph_nvmeof_degraded{kind="failing"}[5m])) == 1
        labels: {severity: critical}
        annotations:
          summary: "Hosts get I/O errors from namespace {{ $labels.object }}; `nvmeof-cli status` says why"

      - alert: NVMeoFIOSlow
        expr: max by (cluster, object) (ceph_nvmeof_degraded{kind="slow"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "I/O to namespace {{ $labels.object }} is slow; `nvmeof-cli status` names the OSD"

      - alert: NVMeoFPoolFull
        expr: max by (cluster, object) (ceph_nvmeof_degraded{kind=~"full|pool"}) == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "Writes to {{ $labels.object }} wait for room"

      - alert: NVMeoFLimitReached
        expr: max by (cluster, object) (ceph_nvmeof_degraded{kind="throttled"}) == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "Namespace {{ $labels.object }} is held back by its QoS limit"

      - alert: NVMeoFHostWithoutPath
        expr: max by (cluster, object) (ceph_nvmeof_degraded{kind="path"}) == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "A host cannot reach the gateway that serves its namespaces: {{ $labels.object }}"

      - alert: NVMeoFHostWithOnePath
        expr: max by (cluster, object) (ceph_nvmeof_degraded{kind="one-path"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A host would lose its namespaces with one gateway: {{ $labels.object }}"

      - alert: NVMeoFHostRefused
        expr: max by (cluster, object) (ceph_nvmeof_degraded{kind="refused"}) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "A host that should get in is refused: {{ $labels.object }}"

      - alert: NVMeoFCephSilent
        expr: max by (cluster, object) (ceph_nvmeof_degraded{kind=~"ceph|monitors"}) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Ceph does not answer a gateway: {{ $labels.object }}"

      - alert: NVMeoFKeyServerDown
        expr: max by (cluster, object) (ceph_nvmeof_degraded{kind="key-server"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Encrypted images could not be opened again: {{ $labels.object }}"

      - alert: NVMeoFTargetRestarted
        expr: max by (cluster, object) (max_over_time(ceph_nvmeof_degraded{kind="restart"}[10m])) == 1
        labels: {severity: warning}
        annotations:
          summary: "The target of {{ $labels.object }} has ended and was started again"

      - alert: NVMeoFFailoverStuck
        expr: max by (cluster, object) (ceph_nvmeof_degraded{kind=~"fence|failover"}) == 1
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
