# Batch pods from a CSV trace, every hour, on top of examples/shop.
#   nodesmith simulate -f examples/shop -f examples/scenarios/shop-reports.yaml
apiVersion: nodesmith.dev/v1alpha1
kind: Scenario
metadata:
  name: shop-reports
spec:
  duration: 3h
  steps:
    - at: 10m
      every: 1h
      replay:
        file: reports.csv
        namespace: shop
        template:
          metadata:
            annotations: {karpenter.sh/do-not-disrupt: "true"}
