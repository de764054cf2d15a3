rule_files: [../../charts/nodesmith/files/alerts.yaml]
evaluation_interval: 5m
tests:
  - interval: 5m
    input_series:
      - series: 'nodesmith_rebuys_total'
        values: 0x12 1x24
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 55m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 70m
        exp_samples:
          - {labels: 'ALERTS{alertname="NodesmithRebuys",alertstate="firing",severity="warning"}', value: 1}
      - expr: ALERTS{alertstate="firing"}
        eval_time: 150m
        exp_samples: []
  - interval: 5m
    input_series:
      - series: 'nodesmith_rollbacks_total{cause="Stranded"}'
        values: 1x30 2 3 4 5 6 7x20
      - series: 'nodesmith_rollbacks_total{cause="Paused"}'
        values: 0+9x50
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 150m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 185m
        exp_samples:
          - {labels: 'ALERTS{alertname="NodesmithRollbacks",alertstate="firing",cause="Stranded",severity="warning"}', value: 1}
      - expr: ALERTS{alertstate="firing"}
        eval_time: 250m
        exp_samples: []
  - interval: 5m
    input_series:
      - series: 'nodesmith_rollbacks_total{cause="NoRoom"}'
        values: _x24 6x30
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 125m
        exp_samples:
          - {labels: 'ALERTS{alertname="NodesmithRollbacks",alertstate="firing",cause="NoRoom",severity="warning"}', value: 1}
      - expr: ALERTS{alertstate="firing"}
        eval_time: 240m
        exp_samples: []
  - interval: 5m
    input_series:
      - series: 'nodesmith_roll_halted{nodepool="web"}'
        values: 0 0 1 1 0
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 5m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 10m
        exp_samples:
          - {labels: 'ALERTS{alertname="NodesmithRollHalted",alertstate="firing",nodepool="web",severity="critical"}', value: 1}
      - expr: ALERTS{alertstate="firing"}
        eval_time: 20m
        exp_samples: []
  - interval: 5m
    input_series:
      - series: 'nodesmith_nodes_staying{nodepool="db",code="PdbNeverAllows"}'
        values: 1x300
      - series: 'nodesmith_nodes_staying{nodepool="db",code="NoCheaperOption"}'
        values: 9x300
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 23h
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 1450m
        exp_samples:
          - {labels: 'ALERTS{alertname="NodesmithNodesHeld",alertstate="firing",code="PdbNeverAllows",nodepool="db",severity="info"}', value: 1}
  - interval: 5m
    input_series:
      - series: 'karpenter_pods_unbound_time_seconds{namespace="shop",name="web-0"}'
        values: 0+300x6
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 15m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 20m
        exp_samples:
          - {labels: 'ALERTS{alertname="NodesmithPodsWaiting",alertstate="firing",namespace="shop",severity="warning"}', value: 1}
  - interval: 1m
    input_series:
      - series: 'karpenter_pods_unbound_time_seconds{name="web-0",namespace="kube-system",exported_namespace="shop"}'
        values: 0+60x20
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 20m
        exp_samples:
          - {labels: 'ALERTS{alertname="NodesmithPodsWaiting",alertstate="firing",namespace="shop",severity="warning"}', value: 1}
  - interval: 5m
    input_series:
      - series: 'nodesmith_pause_start_timestamp_seconds{nodepool="db"}'
        values: 3600x170
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 13h
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 795m
        exp_samples:
          - {labels: 'ALERTS{alertname="NodesmithPauseForgotten",alertstate="firing",nodepool="db",severity="warning"}', value: 1}
  - interval: 5m
    input_series:
      - series: 'nodesmith_karpenter_pods'
        values: 0 2 2 0 0 0
      - series: 'nodesmith_karpenter_leads'
        values: 0 0 0 0 1 1
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 5m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 10m
        exp_samples: &karpenter
          - {labels: 'ALERTS{alertname="NodesmithKarpenterRuns",alertstate="firing",severity="warning"}', value: 1}
      - expr: ALERTS{alertstate="firing"}
        eval_time: 15m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 25m
        exp_samples: *karpenter
