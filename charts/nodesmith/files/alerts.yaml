groups:
  - name: nodesmith
    rules:
      - alert: NodesmithRebuys
        expr: sum(increase(nodesmith_rebuys_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: A node was bought for a pod that a consolidation had displaced.
          runbook: docs/guides/runbook.md#nodesmithrebuys
      - alert: NodesmithRollbacks
        # A counter that appears for the first time has no increase, so new series are added whole.
        expr: >-
          sum by (cause) (
            (nodesmith_rollbacks_total{cause!~"Paused|PauseUnreadable|RollHalted|Needed"}
              unless last_over_time(nodesmith_rollbacks_total[15m] offset 1h))
            or increase(nodesmith_rollbacks_total{cause!~"Paused|PauseUnreadable|RollHalted|Needed"}[1h])
          ) >= 5
        labels: {severity: warning}
        annotations:
          summary: Moves keep being rolled back, with the cause {{ $labels.cause }}.
          runbook: docs/guides/runbook.md#nodesmithrollbacks
      - alert: NodesmithRollHalted
        expr: max by (nodepool) (nodesmith_roll_halted) == 1
        labels: {severity: critical}
        annotations:
          summary: Pods fail on the new nodes of nodepool {{ $labels.nodepool }}, so its roll has halted.
          runbook: docs/guides/runbook.md#nodesmithrollhalted
      - alert: NodesmithNodesHeld
        expr: >-
          max by (nodepool, code) (max_over_time(
            nodesmith_nodes_staying{code=~"DoNotDisrupt|PdbExhausted|PdbNeverAllows|SeveralPdbs|BarePod|Backoff|BudgetInvalid"}[10m]
          )) > 0
        for: 24h
        labels: {severity: info}
        annotations:
          summary: For a day, {{ $labels.code }} has held nodes of nodepool {{ $labels.nodepool }}.
          runbook: docs/guides/runbook.md#nodesmithnodesheld
      - alert: NodesmithPodsWaiting
        # A scrape that adds the controller's own namespace renames the pod's to exported_namespace.
        expr: >-
          count by (namespace) (
            label_replace(karpenter_pods_unbound_time_seconds > 900, "namespace", "$1", "exported_namespace", "(.+)")
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: Pods in {{ $labels.namespace }} have waited for a node for over 15 minutes.
          runbook: docs/guides/runbook.md#nodesmithpodswaiting
      - alert: NodesmithPauseForgotten
        expr: time() - min by (nodepool) (nodesmith_pause_start_timestamp_seconds) > 12 * 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Disruption has been paused for over 12 hours, or the switch cannot be read.
          runbook: docs/guides/runbook.md#nodesmithpauseforgotten
      - alert: NodesmithKarpenterRuns
        expr: max(nodesmith_karpenter_leads) > 0 or max(nodesmith_karpenter_pods) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Karpenter is running beside nodesmith.
          runbook: docs/guides/runbook.md#nodesmithkarpenterruns
