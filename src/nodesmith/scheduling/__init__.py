"""kube-scheduler's rules, each giving a reason when it refuses."""
