"""The planners' model of a cluster: nodes, pod classes, topology counts and the catalogue."""
