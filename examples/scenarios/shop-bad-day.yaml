# Things that go wrong, one after another, for examples/shop.
#   nodesmith simulate -f examples/shop -f examples/scenarios/shop-bad-day.yaml
apiVersion: nodesmith.dev/v1alpha1
kind: Scenario
metadata:
  name: shop-bad-day
spec:
  duration: 3h
  world:
    podStart: 20s
    podStop: 10s
    nodeTermination: 45s
  steps:
    # Spot runs out, and two nodes are taken back.
    - at: 20m
      shortage: {capacityType: spot, for: 30m}
    - at: 21m
      interrupt: {nodePool: general, count: 2}
    # A release names an image that was never pushed, and is undone.
    - at: 1h
      breakImage: {image: "shop.example/web:1.1"}
    - at: 1h
      rollout: {target: deployment/shop/web, image: "shop.example/web:1.1"}
    - at: 1h15m
      rollout: {target: deployment/shop/web, image: "shop.example/web:1.0"}
    # An agent keeps new nodes to itself for two minutes, and the controller dies during a scale-up.
    - at: 1h30m
      lateTaint: {key: agent.example/not-ready, stays: 2m, for: 20m}
    - at: 1h31m
      scale: {target: deployment/shop/fulfilment, replicas: 60}
    - at: 1h31m2s
      restartController: {down: 30s}
    - at: 2h
      scale: {target: deployment/shop/fulfilment, replicas: 8}
