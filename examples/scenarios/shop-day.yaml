# A day of examples/shop, from midnight: traffic that rises and falls, a queue that comes in bursts, and a release.
#   nodesmith simulate -f examples/shop -f examples/scenarios/shop-day.yaml --sweep
apiVersion: nodesmith.dev/v1alpha1
kind: Scenario
metadata:
  name: shop-day
spec:
  start: 2026-03-02T00:00:00Z
  duration: 24h
  world:
    podStart: 20s
  steps:
    - every: 2h
      scale: {target: deployment/shop/recommendations, replicas: [4, 2, 2, 4, 8, 10, 14, 10, 8, 16, 12, 6]}
    - at: 30m
      every: 3h
      scale: {target: deployment/shop/cart, replicas: [4, 2, 6, 14, 10, 12, 20, 8]}
    - at: 1h15m
      every: 90m
      scale: {target: deployment/shop/fulfilment, replicas: [8, 30, 12, 6, 24]}
    - at: 10h40m
      rollout: {target: deployment/shop/catalog, image: "shop.example/catalog:1.1"}
