# promtool test rules tests.yaml
rule_files: [nvmeof.yaml]
tests:
  - name: a gateway stops answering
    input_series:
      - series: 'up{job="nvmeof", instance="a"}'
        values: 0x5
      - series: 'up{job="nvmeof", instance="b"}'
        values: 1x5
      - series: 'up{job="node", instance="c"}'
        values: 0x5
    alert_rule_test:
      - {alertname: NVMeoFGatewayUnreachable, eval_time: 1m}
      - alertname: NVMeoFGatewayUnreachable
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, job: nvmeof, instance: a}
            exp_annotations:
              summary: The gateway on a does not answer

  - name: a target fails
    input_series:
      - series: 'ceph_nvmeof_degraded{instance="a", kind="gateway", object="gw"}'
        values: 1x5
    alert_rule_test:
      - {alertname: NVMeoFTargetFailing, eval_time: 1m}
      - alertname: NVMeoFTargetFailing
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, kind: gateway, object: gw}
            exp_annotations:
              summary: Gateway gw runs, but its target does not work

  - name: a standby gateway alone is no alarm
    input_series:
      - series: 'ceph_nvmeof_bdev_serving{instance="a", bdev_name="served"}'
        values: 1x5
      - series: 'ceph_nvmeof_bdev_serving{instance="b", bdev_name="served"}'
        values: 0x5
      - series: 'ceph_nvmeof_bdev_serving{instance="a", bdev_name="lost"}'
        values: 1 0x4
      - series: 'ceph_nvmeof_bdev_serving{instance="b", bdev_name="lost"}'
        values: 0x5
    alert_rule_test:
      - {alertname: NVMeoFNamespaceNotServed, eval_time: 1m}
      - alertname: NVMeoFNamespaceNotServed
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, bdev_name: lost}
            exp_annotations:
              summary: No gateway serves lost, so its hosts' I/O waits

  - name: an image cannot be opened
    input_series:
      - series: 'ceph_nvmeof_degraded{instance="a", kind="namespace", object="nqn/1"}'
        values: 1x5
    alert_rule_test:
      - {alertname: NVMeoFNamespaceBroken, eval_time: 1m}
      - alertname: NVMeoFNamespaceBroken
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, kind: namespace, object: nqn/1}
            exp_annotations:
              summary: The gateway on a cannot open namespace nqn/1

  - name: a short run of I/O errors is an alert
    input_series:
      - series: 'ceph_nvmeof_degraded{instance="a", kind="failing", object="nqn/1"}'
        values: 1 stale
    alert_rule_test:
      - alertname: NVMeoFIOFailing
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, object: nqn/1}
            exp_annotations:
              summary: Hosts get I/O errors from namespace nqn/1; `nvmeof-cli status` says why
      - {alertname: NVMeoFIOFailing, eval_time: 7m}

  - name: a fence that every gateway reports is one alert
    input_series:
      - series: 'ceph_nvmeof_degraded{instance="a", kind="fence", object="f"}'
        values: 1x5
      - series: 'ceph_nvmeof_degraded{instance="b", kind="fence", object="f"}'
        values: 1x5
    alert_rule_test:
      - {alertname: NVMeoFFailoverStuck, eval_time: 0m}
      - alertname: NVMeoFFailoverStuck
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, object: f}
            exp_annotations:
              summary: A failover waits for Ceph's monitors to blocklist a gateway

  - name: a listener cannot start
    input_series:
      - series: 'ceph_nvmeof_degraded{instance="a", kind="listener", object="l"}'
        values: 1x9
      - series: 'ceph_nvmeof_degraded{instance="a", kind="fence", object="f"}'
        values: 1x9
    alert_rule_test:
      - {alertname: NVMeoFConfigurationNotApplied, eval_time: 4m}
      - alertname: NVMeoFConfigurationNotApplied
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, kind: listener, object: l}
            exp_annotations:
              summary: On a, listener l does not work

  - name: a swap is left half done
    input_series:
      - series: 'ceph_nvmeof_degraded{instance="a", kind="group", object="upstream"}'
        values: 1x70
    alert_rule_test:
      - {alertname: NVMeoFSwapUnfinished, eval_time: 50m}
      - alertname: NVMeoFSwapUnfinished
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, kind: group, object: upstream}
            exp_annotations:
              summary: The gateway on a has stood by for an hour beside an upstream gateway

  - name: one read in ten is slow
    input_series:
      - series: 'ceph_nvmeof_bdev_latency_seconds_bucket{bdev_name="slow", operation="read", le="0.25"}'
        values: 0+90x20
      - series: 'ceph_nvmeof_bdev_latency_seconds_bucket{bdev_name="slow", operation="read", le="1"}'
        values: 0+100x20
      - series: 'ceph_nvmeof_bdev_latency_seconds_bucket{bdev_name="slow", operation="read", le="+Inf"}'
        values: 0+100x20
      - series: 'ceph_nvmeof_bdev_latency_seconds_bucket{bdev_name="quick", operation="read", le="0.25"}'
        values: 0+100x20
      - series: 'ceph_nvmeof_bdev_latency_seconds_bucket{bdev_name="quick", operation="read", le="+Inf"}'
        values: 0+100x20
    alert_rule_test:
      - {alertname: NVMeoFHighTailLatency, eval_time: 5m}
      - alertname: NVMeoFHighTailLatency
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, bdev_name: slow, operation: read}
            exp_annotations:
              summary: One read in a hundred on slow takes over 250 ms in Ceph

  - name: only a busy image with no direct I/O counts
    input_series:
      - series: 'ceph_nvmeof_bdev_ios_total{bdev_name="busy", path="librbd"}'
        values: 0+600000x60
      - series: 'ceph_nvmeof_bdev_ios_total{bdev_name="busy", path="direct"}'
        values: 0x60
      - series: 'ceph_nvmeof_bdev_ios_total{bdev_name="mixed", path="librbd"}'
        values: 0+600000x60
      - series: 'ceph_nvmeof_bdev_ios_total{bdev_name="mixed", path="direct"}'
        values: 0+10x60
      - series: 'ceph_nvmeof_bdev_ios_total{bdev_name="idle", path="librbd"}'
        values: 0+60x60
      - series: 'ceph_nvmeof_bdev_ios_total{bdev_name="idle", path="direct"}'
        values: 0x60
    alert_rule_test:
      - {alertname: NVMeoFDirectPathUnused, eval_time: 20m}
      - alertname: NVMeoFDirectPathUnused
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: info, bdev_name: busy, path: librbd}
            exp_annotations:
              summary: busy is busy, and all of its I/O takes the slower path through librbd

  - name: each culprit has its own alert
    input_series:
      - {series: 'ceph_nvmeof_degraded{instance="a", kind="stuck", object="stuck1"}', values: 1x20}
      - {series: 'ceph_nvmeof_degraded{instance="a", kind="slow", object="slow1"}', values: 1x20}
      - {series: 'ceph_nvmeof_degraded{instance="a", kind="full", object="full1"}', values: 1x20}
      - {series: 'ceph_nvmeof_degraded{instance="a", kind="throttled", object="throttled1"}', values: 1x20}
      - {series: 'ceph_nvmeof_degraded{instance="a", kind="path", object="path1"}', values: 1x20}
      - {series: 'ceph_nvmeof_degraded{instance="a", kind="one-path", object="one-path1"}', values: 1x20}
      - {series: 'ceph_nvmeof_degraded{instance="a", kind="refused", object="refused1"}', values: 1x20}
      - {series: 'ceph_nvmeof_degraded{instance="a", kind="ceph", object="ceph1"}', values: 1x20}
      - {series: 'ceph_nvmeof_degraded{instance="a", kind="key-server", object="key-server1"}', values: 1x20}
      - {series: 'ceph_nvmeof_degraded{instance="a", kind="restart", object="restart1"}', values: 1x20}
    alert_rule_test:
      - alertname: NVMeoFIOStuck
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, object: stuck1}
            exp_annotations: {summary: "I/O to namespace stuck1 is stuck; `nvmeof-cli status` names the OSD"}
      - alertname: NVMeoFIOSlow
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, object: slow1}
            exp_annotations: {summary: "I/O to namespace slow1 is slow; `nvmeof-cli status` names the OSD"}
      - alertname: NVMeoFPoolFull
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, object: full1}
            exp_annotations: {summary: "Writes to full1 wait for room"}
      - alertname: NVMeoFLimitReached
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: info, object: throttled1}
            exp_annotations: {summary: "Namespace throttled1 is held back by its QoS limit"}
      - alertname: NVMeoFHostWithoutPath
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, object: path1}
            exp_annotations: {summary: "A host cannot reach the gateway that serves its namespaces: path1"}
      - alertname: NVMeoFHostWithOnePath
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, object: one-path1}
            exp_annotations: {summary: "A host would lose its namespaces with one gateway: one-path1"}
      - alertname: NVMeoFHostRefused
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, object: refused1}
            exp_annotations: {summary: "A host that should get in is refused: refused1"}
      - alertname: NVMeoFCephSilent
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, object: ceph1}
            exp_annotations: {summary: "Ceph does not answer a gateway: ceph1"}
      - alertname: NVMeoFKeyServerDown
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, object: key-server1}
            exp_annotations: {summary: "Encrypted images could not be opened again: key-server1"}
      - alertname: NVMeoFTargetRestarted
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, object: restart1}
            exp_annotations: {summary: "The target of restart1 has ended and was started again"}
