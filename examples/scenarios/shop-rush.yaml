# A rush for examples/shop, and the calm after it.
#   nodesmith simulate -f examples/shop -f examples/scenarios/shop-rush.yaml
apiVersion: nodesmith.dev/v1alpha1
kind: Scenario
metadata:
  name: shop-rush
spec:
  duration: 15m
  steps:
    - at: 5m
      scale: {target: deployment/shop/recommendations, replicas: 10}
    - at: 10m
      scale: {target: deployment/shop/recommendations, replicas: 4}
