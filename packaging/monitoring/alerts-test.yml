# Unit tests of alerts.yml, for `promtool test rules`. In each, gateway a has the fault and b does not.
rule_files:
  - alerts.yml

tests:
  - name: down
    interval: 1m
    input_series:
      - series: 'up{job="vpn", instance="a"}'
        values: 1 1 0x10
      - series: 'lanegate_info{job="vpn", instance="a", name="wg0"}'
        values: 1 1 stale
      - series: 'up{job="printer", instance="b"}'
        values: 0x12
    alert_rule_test:
      - alertname: LanegateDown
        eval_time: 2m
        exp_alerts: []
      - alertname: LanegateDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: vpn, instance: a, severity: critical}
            exp_annotations:
              summary: "a does not answer. Run `lanegate status` there, and read its log."

  - name: unhealthy
    interval: 1m
    input_series:
      - series: 'lanegate_healthy{job="vpn", instance="a"}'
        values: 1 0 0 0
      - series: 'lanegate_healthy{job="vpn", instance="b"}'
        values: 1 0 1 1
    alert_rule_test:
      - alertname: LanegateUnhealthy
        eval_time: 1m
        exp_alerts: []
      - alertname: LanegateUnhealthy
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: vpn, instance: a, severity: critical}
            exp_annotations:
              summary: "a is unhealthy. `lanegate status` names the cause and the cure."

  - name: a silent site, but not a phone, nor a site that another node has
    interval: 1m
    input_series:
      - series: 'lanegate_peer_connected{job="vpn", instance="a", peer="berlin", public_key="1"}'
        values: 1 0x9
      - series: 'lanegate_peer_site{job="vpn", instance="a", peer="berlin", public_key="1"}'
        values: 1x10
      - series: 'lanegate_peer_connected{job="vpn", instance="a", peer="phone", public_key="2"}'
        values: 0x10
      - series: 'lanegate_peer_connected{job="vpn", instance="a", peer="paris", public_key="3"}'
        values: 0x10
      - series: 'lanegate_peer_site{job="vpn", instance="a", peer="paris", public_key="3"}'
        values: 1x10
      - series: 'lanegate_peer_connected{job="vpn", instance="b", peer="paris", public_key="3"}'
        values: 1x10
      - series: 'lanegate_peer_site{job="vpn", instance="b", peer="paris", public_key="3"}'
        values: 1x10
    alert_rule_test:
      - alertname: LanegateSiteSilent
        eval_time: 4m
        exp_alerts: []
      - alertname: LanegateSiteSilent
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: vpn, peer: berlin, public_key: "1", severity: critical}
            exp_annotations:
              summary: "The site berlin is not connected. `lanegate status --peer` says why."

  - name: drops for lack of capacity, but not by policy
    interval: 1m
    input_series:
      - series: 'lanegate_dropped_packets_total{job="vpn", instance="a", reason="overload"}'
        values: 0+600x20
      - series: 'lanegate_port_missed_packets_total{job="vpn", instance="a"}'
        values: 0+600x20
      - series: 'lanegate_port_received_packets_total{job="vpn", instance="a"}'
        values: 0+60000x20
      - series: 'lanegate_dropped_packets_total{job="vpn", instance="b", reason="overload"}'
        values: 0x20
      - series: 'lanegate_dropped_packets_total{job="vpn", instance="b", reason="denied"}'
        values: 0+6000x20
      - series: 'lanegate_port_missed_packets_total{job="vpn", instance="b"}'
        values: 0x20
      - series: 'lanegate_port_received_packets_total{job="vpn", instance="b"}'
        values: 0+60000x20
    alert_rule_test:
      - alertname: LanegateDropping
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: vpn, instance: a, severity: warning}
            exp_annotations:
              summary: "a loses 2% of its packets for lack of capacity."

  - name: a busy thread
    interval: 1m
    input_series:
      - series: 'lanegate_thread_busy_seconds_total{job="vpn", instance="a", thread="packets 0"}'
        values: 0+57x20
      - series: 'lanegate_thread_busy_seconds_total{job="vpn", instance="b", thread="packets 0"}'
        values: 0+45x20
    alert_rule_test:
      - alertname: LanegateThreadNearLimit
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: vpn, instance: a, thread: packets 0, severity: warning}
            exp_annotations:
              summary: "The thread `packets 0` of a is near its limit. Add threads or nodes."

  - name: NAT ports
    interval: 1m
    input_series:
      - series: 'lanegate_nat_ports_used{job="vpn", instance="a"}'
        values: 750x10
      - series: 'lanegate_nat_ports_limit{job="vpn", instance="a"}'
        values: 1000x10
      - series: 'lanegate_dropped_packets_total{job="vpn", instance="a", reason="nat_ports_exhausted"}'
        values: 0+5x10
      - series: 'lanegate_nat_ports_used{job="vpn", instance="b"}'
        values: 600x10
      - series: 'lanegate_nat_ports_limit{job="vpn", instance="b"}'
        values: 1000x10
      - series: 'lanegate_dropped_packets_total{job="vpn", instance="b", reason="nat_ports_exhausted"}'
        values: 7x10
    alert_rule_test:
      - alertname: LanegateNatPortsLow
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: vpn, instance: a, severity: warning}
            exp_annotations:
              summary: "a is running out of NAT ports. Add a NATAddress, or widen NATPorts."
      - alertname: LanegateNatRefusing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: vpn, instance: a, reason: nat_ports_exhausted, severity: warning}
            exp_annotations:
              summary: "a refuses new NAT flows. `lanegate flows` shows who has the ports."

  - name: the audit log
    interval: 1m
    input_series:
      - series: 'lanegate_lost_audit_records_total{job="vpn", instance="a"}'
        values: 0 0 9 9
      - series: 'lanegate_lost_audit_records_total{job="vpn", instance="b"}'
        values: 4x3
    alert_rule_test:
      - alertname: LanegateAuditRecordsLost
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: vpn, instance: a, severity: warning}
            exp_annotations:
              summary: "The audit log of a is losing records. Its disk may be full or slow."
