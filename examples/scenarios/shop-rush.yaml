# A rush hour for examples/shop, and the calm after it.
#   nodesmith simulate -f examples/shop -f examples/scenarios/shop-rush.yaml
apiVersion: nodesmith.dev/v1alpha1
kind: Scenario
metadata:
  name: shop-rush
spec:
  duration: 1h
  steps:
    - at: 10m
      scale: {target: deployment/shop/fulfilment, replicas: 80}
    - at: 15m
      scale: {target: deployment/shop/recommendations, replicas: 16}
    - at: 35m
      scale: {target: deployment/shop/fulfilment, replicas: 8}
    - at: 40m
      scale: {target: deployment/shop/recommendations, replicas: 4}
