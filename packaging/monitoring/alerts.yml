# Prometheus alert rules for Lanegate. Give each gateway, failover pair or pool a scrape job of its own.
groups:
  - name: lanegate
    rules:
      - alert: LanegateDown
        expr: up == 0 and on (job, instance) last_over_time(lanegate_info[1d])
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} does not answer. Run `lanegate status` there, and read its log."

      - alert: LanegateUnhealthy
        expr: lanegate_healthy == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} is unhealthy. `lanegate status` names the cause and the cure."

      # A site needs only one gateway of its pair or pool. Without PersistentKeepalive, an idle site looks silent too.
      - alert: LanegateSiteSilent
        expr: max by (job, peer, public_key) (lanegate_peer_connected and lanegate_peer_site) == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The site {{ $labels.peer }} is not connected. `lanegate status --peer` says why."

      # Only the drops that mean a lack of capacity. Anyone on the internet can cause the others.
      - alert: LanegateDropping
        expr: >-
          (
            sum by (job, instance) (rate(lanegate_dropped_packets_total{reason=~"overload|no_buffer|send_failed"}[5m]))
            + sum by (job, instance) (rate(lanegate_port_missed_packets_total[5m]))
            > 1
          ) / sum by (job, instance) (rate(lanegate_port_received_packets_total[5m])) > 0.001
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} loses {{ $value | humanizePercentage }} of its packets for lack of capacity."

      - alert: LanegateThreadNearLimit
        expr: rate(lanegate_thread_busy_seconds_total[5m]) > 0.85
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The thread `{{ $labels.thread }}` of {{ $labels.instance }} is near its limit. Add threads or nodes."

      # One peer gets at most three quarters of the free ports, so the threshold must be below that.
      - alert: LanegateNatPortsLow
        expr: lanegate_nat_ports_used / (lanegate_nat_ports_limit > 0) > 0.7
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} is running out of NAT ports. Add a NATAddress, or widen NATPorts."

      - alert: LanegateNatRefusing
        expr: rate(lanegate_dropped_packets_total{reason=~"nat_ports_exhausted|nat_table_full"}[5m]) > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} refuses new NAT flows. `lanegate flows` shows who has the ports."

      - alert: LanegateAuditRecordsLost
        expr: increase(lanegate_lost_audit_records_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "The audit log of {{ $labels.instance }} is losing records. Its disk may be full or slow."
