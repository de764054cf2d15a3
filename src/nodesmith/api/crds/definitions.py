"""Pools, claims and kwok's class. A changed default would change the drift hash of every pool that relies on it."""

from nodesmith.api import keys, kinds
from nodesmith.api.core.names import LONGEST_VALUE, VALUE_PATTERN
from nodesmith.api.crds.schema import (
    array,
    choice,
    column,
    condition_path,
    conditions,
    definition,
    duration,
    integer,
    mapping,
    record,
    resources,
    ruled,
    text,
    timestamp,
)
from nodesmith.api.crds.template import CLAIM_MAY_USE, POOL_MAY_USE, claim_spec, reserved_key_rules
from nodesmith.api.karpenter import DRIFTED, EMPTY, READY, UNDERUTILIZED, KwokNodeClass
from nodesmith.api.meta import Json
from nodesmith.api.validation import CONSOLIDATION_POLICIES


def node_pool() -> Json:
    status = {
        "conditions": conditions("Whether the pool can launch nodes, and if not, why."),
        "nodes": integer("How many nodes the pool has.", format="int64", default=0),
        "resources": resources("The total capacity of those nodes."),
        "nodeClassObservedGeneration": integer("The node class's generation when last read.", format="int64"),
    }
    fields = {"spec": _pool_spec(), "status": record("What the controller has observed.", status)}
    columns = [
        column("NodeClass", ".spec.template.spec.nodeClassRef.name"),
        column("Nodes", ".status.nodes"),
        column("Ready", condition_path(READY)),
        column("Age", ".metadata.creationTimestamp", "date"),
        column("Weight", ".spec.weight", "integer", wide=True),
        column("CPU", ".status.resources.cpu", wide=True),
        column("Memory", ".status.resources.memory", wide=True),
    ]
    root = record("The nodes that may be launched for pods, and when they may be removed.", fields, ["spec"])
    scale = {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.nodes"}
    return definition(kinds.NODE_POOL, root, columns, scale=scale)


def node_claim() -> Json:
    needs = record("The room that the node must have.", {"requests": resources("The least allocatable amounts.")})
    spec = claim_spec("The node that is wanted.", CLAIM_MAY_USE, resources=needs)
    status = {
        "conditions": conditions("How far the node has come, from launch to termination.", need_reason=False),
        "nodeName": text("The Node, once it has joined."),
        "providerID": text("The provider's name for the instance."),
        "imageID": text("The image that the instance runs."),
        "capacity": resources("The node's expected size."),
        "allocatable": resources("The part of that which pods can use."),
        "lastPodEventTime": timestamp("When a pod last came or went."),
    }
    fields = {
        "spec": ruled(spec, {"a NodeClaim's spec cannot be changed": "self == oldSelf"}),
        "status": record("What the controller has observed.", status),
    }
    columns = [
        column("Type", _label_path(keys.INSTANCE_TYPE)),
        column("Capacity", _label_path(keys.CAPACITY_TYPE)),
        column("Zone", _label_path(keys.ZONE)),
        column("Node", ".status.nodeName"),
        column("Ready", condition_path(READY)),
        column("Age", ".metadata.creationTimestamp", "date"),
        column("ImageID", ".status.imageID", wide=True),
        column("ID", ".status.providerID", wide=True),
        column("NodePool", _label_path(keys.NODE_POOL), wide=True),
        column("NodeClass", ".spec.nodeClassRef.name", wide=True),
        column("Drifted", condition_path(DRIFTED), wide=True),
    ]
    root = record("A request for one node. Deleting it drains and removes the node.", fields, ["spec"])
    return definition(kinds.NODE_CLAIM, root, columns)


def kwok_node_class(kind: kinds.Kind[KwokNodeClass]) -> Json:
    spec = {"nodeRegistrationDelay": duration("The time from a launch until its Node appears.")}
    status = {"conditions": conditions("Whether nodes can be launched with this class.", keyed=False)}
    ready = {"type": READY, "status": "True", "reason": READY, "message": ""}
    born_ready = {"conditions": [ready | {"lastTransitionTime": "2024-01-01T01:01:01Z"}]}
    fields = {
        "spec": record("How the stand-in nodes behave.", spec),
        "status": record("Ready by default, since there is nothing to set up.", status, default=born_ready),
    }
    root = record("Settings for stand-in nodes, which have no machine behind them.", fields)
    return definition(kind, root, short_names=["kwoknc", "kwokncs"])


def _pool_spec() -> Json:
    fields = {
        "template": _template(),
        "disruption": _disruption(),
        "limits": resources("The most capacity that the pool may have in all. The key `nodes` limits their number."),
        "weight": integer("Heavier pools are tried first.", format="int32", minimum=1, maximum=100),
        "replicas": integer("Makes the pool static: its size no longer follows pods.", format="int64", minimum=0),
    }
    rules = {
        "replicas cannot be added to or removed from an existing pool": "has(oldSelf.replicas) == has(self.replicas)",
        "a pool with replicas can limit only nodes": (
            "!(has(self.replicas) && has(self.limits)) || size(self.limits) == ('nodes' in self.limits ? 1 : 0)"
        ),
        "a pool with replicas cannot have a weight": "!(has(self.replicas) && has(self.weight))",
    }
    return ruled(record("The pool's rules.", fields, ["template"]), rules)


def _template() -> Json:
    value = {"type": "string", "maxLength": LONGEST_VALUE, "pattern": VALUE_PATTERN}
    key_rules = {message: f"self.all(k, {rule})" for message, rule in reserved_key_rules("k", POOL_MAY_USE).items()}
    metadata = {
        "labels": ruled(mapping("Labels for each claim and node.", value, "atomic", maxProperties=100), key_rules),
        "annotations": mapping("Annotations for each claim and node.", {"type": "string"}),
    }
    spec = claim_spec("What every node of the pool must be like.", POOL_MAY_USE)
    fixed = {
        f"the node class's {part} cannot be changed": f"oldSelf.{part} == self.{part}" for part in ("group", "kind")
    }
    spec["properties"]["nodeClassRef"] = ruled(spec["properties"]["nodeClassRef"], fixed)
    fields = {"metadata": record("What the pool's claims and nodes are marked with.", metadata), "spec": spec}
    return record("The pattern for the pool's NodeClaims.", fields, ["spec"])


def _disruption() -> Json:
    budgets = array("The strictest active budget applies.", _budget(), maxItems=50, default=[{"nodes": "10%"}])
    paired = {"a budget's schedule and duration go together": "self.all(b, has(b.duration) == has(b.schedule))"}
    fields = {
        "consolidateAfter": duration(
            "How long after a pod came or went a node may be consolidated. Never keeps even empty nodes.", never=True
        ),
        "consolidationPolicy": choice(
            "Which nodes may be consolidated.", CONSOLIDATION_POLICIES, default="WhenEmptyOrUnderutilized"
        ),
        "budgets": ruled(budgets, paired),
    }
    return record("When nodes may be removed.", fields, ["consolidateAfter"], default={"consolidateAfter": "0s"})


def _budget() -> Json:
    reason = {"type": "string", "enum": [UNDERUTILIZED, EMPTY, DRIFTED]}
    macros = "annually|yearly|monthly|weekly|daily|midnight|hourly"
    fields = {
        "nodes": text(
            "A count, or a percentage of the pool's nodes that is rounded up.",
            pattern="^([0-9]+|([0-9]{1,2}|100)%)$",
            default="10%",
        ),
        "reasons": array("The kinds of disruption that it limits. Unset, it limits all.", reason, "set", maxItems=50),
        "schedule": text(
            "When it becomes active, as a cron schedule in UTC. Unset, it always is.",
            pattern=rf"^@({macros})|(.+\s){{4}}.+$",
        ),
        "duration": text("How long it then stays active.", pattern="^([0-9]+h|([0-9]+h)?[0-9]+m)(0s)?$"),
    }
    return record("A limit on how many nodes may be going at once.", fields, ["nodes"])


def _label_path(key: str) -> str:
    return ".metadata.labels." + key.replace(".", r"\.")
