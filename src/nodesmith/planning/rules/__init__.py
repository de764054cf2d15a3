"""The rules that say whether a pod may be evicted and a node removed."""
