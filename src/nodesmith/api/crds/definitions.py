"""The definitions of pools, claims, overlays, capacity buffers and kwok's class.

A changed default would change the drift hash of every pool that relies on it.
"""

from nodesmith.api import keys, kinds
from nodesmith.api.buffer import ACTIVE_CAPACITY
from nodesmith.api.core.quantity import CPU, EPHEMERAL_STORAGE, MEMORY, PODS
from nodesmith.api.core.selectors import COMPARISONS, KEY_PATTERN, LONGEST_VALUE, VALUE_PATTERN
from nodesmith.api.crds.schema import (
    age_column,
    array,
    choice,
    column,
    condition_column,
    conditions,
    definition,
    duration,
    integer,
    label_key,
    mapping,
    record,
    resources,
    ruled,
    text,
    timestamp,
)
from nodesmith.api.karpenter import DRIFTED, EMPTY, READY, UNDERUTILIZED, KwokNodeClass
from nodesmith.api.meta import Json
from nodesmith.api.validation import CONSOLIDATION_POLICIES, EFFECTS, MOST_MIN_VALUES, OPERATORS

_FRACTION = r"(\.[0-9]+)?"
_AMOUNT = r"[0-9]*\.?[0-9]+"

POOL_MAY_USE = (keys.CAPACITY_TYPE,)
CLAIM_MAY_USE = (keys.CAPACITY_TYPE, keys.NODE_POOL)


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
        condition_column(READY),
        age_column(),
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
    fixed = ruled(spec, {"a NodeClaim's spec cannot be changed": "self == oldSelf"})
    fields = {"spec": fixed, "status": record("What the controller has observed.", status)}
    columns = [
        column("Type", _label_path(keys.INSTANCE_TYPE)),
        column("Capacity", _label_path(keys.CAPACITY_TYPE)),
        column("Zone", _label_path(keys.ZONE)),
        column("Node", ".status.nodeName"),
        condition_column(READY),
        age_column(),
        column("ImageID", ".status.imageID", wide=True),
        column("ID", ".status.providerID", wide=True),
        column("NodePool", _label_path(keys.NODE_POOL), wide=True),
        column("NodeClass", ".spec.nodeClassRef.name", wide=True),
        condition_column(DRIFTED, wide=True),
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
    fixed = {f"the node class's {key} cannot be changed": f"oldSelf.{key} == self.{key}" for key in ("group", "kind")}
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


def node_overlay() -> Json:
    status = {"conditions": conditions("Whether the overlay is in force, and if not, why.")}
    fields = {"spec": _overlay_spec(), "status": record("What the controller has observed.", status)}
    columns = [condition_column(READY), age_column(), column("Weight", ".spec.weight", "integer", wide=True)]
    root = record("A correction to the price or the resources of some instance types.", fields, ["spec"])
    return definition(kinds.NODE_OVERLAY, root, columns, short_names=["overlays"])


def capacity_buffer() -> Json:
    status = {
        "conditions": conditions("Whether the buffer is usable, and whether its room is there."),
        "replicas": integer("How many places the spec comes to.", format="int32"),
        "podTemplateRef": _template_ref("The PodTemplate that was read."),
        "podTemplateGeneration": integer("Its generation when last read.", format="int64"),
        "provisioningStrategy": text("The strategy that was read."),
    }
    fields = {"spec": _buffer_spec(), "status": record("What the controller has observed.", status)}
    columns = [
        column("Strategy", ".spec.provisioningStrategy"),
        column("PodTemplate", ".status.podTemplateRef.name"),
        column("Replicas", ".status.replicas", "integer"),
        *(column(f"Conditions{key.title()}", f".status.conditions[*].{key}") for key in ("type", "status", "reason")),
        age_column(),
    ]
    root = record("Room that is kept free for pods that do not exist yet.", fields, ["spec"])
    return definition(kinds.CAPACITY_BUFFER, root, columns, short_names=["cb"], category="autoscaling")


def _overlay_spec() -> Json:
    tests = requirements("Tests that an offering, with its pool's labels, must all pass.", CLAIM_MAY_USE)
    listed = "self.all(r, r.operator != 'NotIn' || (has(r.values) && size(r.values) > 0))"
    built_in = [CPU, MEMORY, EPHEMERAL_STORAGE, PODS]
    fields = {
        "requirements": ruled(tests, {"NotIn needs at least one value": listed}),
        "price": text("Dollars an hour, in place of the catalogue's price.", pattern=f"^[0-9]+{_FRACTION}$"),
        "priceAdjustment": text(
            "A signed amount or percentage that is added to the catalogue's price, such as +0.1 or -20%.",
            pattern=rf"^([+-]{_AMOUNT}|\+{_AMOUNT}%|-([0-9]{{1,2}}{_FRACTION}|100)%)$",
        ),
        "capacity": ruled(
            resources("Extended resources that the nodes will have."),
            {"only extended resources can be added": f"!self.exists(k, k in {built_in})"},
        ),
        "weight": integer("Where overlays disagree, the heavier wins.", format="int32", minimum=1, maximum=10000),
    }
    rules = {"price and priceAdjustment cannot both be set": "!(has(self.price) && has(self.priceAdjustment))"}
    return ruled(record("What is corrected, and where.", fields, ["requirements"]), rules)


def _buffer_spec() -> Json:
    workload = {
        "apiGroup": text("Its API group, such as apps."),
        "kind": text("Its kind.", minLength=1),
        "name": text("Its name.", minLength=1),
    }
    fields = {
        "provisioningStrategy": text("How the room is kept.", default=ACTIVE_CAPACITY),
        "podTemplateRef": _template_ref("A PodTemplate in this namespace. One place holds one such pod."),
        "scalableRef": record(
            "A workload in this namespace. One place holds one of its pods.", workload, ["kind", "name"]
        ),
        "replicas": integer("How many places to keep.", format="int32", minimum=0),
        "percentage": integer("The places as a share of the workload's replicas.", format="int32", minimum=0),
        "limits": resources("The most that all the places may request together."),
    }
    rules = {
        "podTemplateRef and scalableRef cannot both be set": "!has(self.podTemplateRef) || !has(self.scalableRef)",
        "podTemplateRef needs replicas or limits": (
            "has(self.replicas) || has(self.limits) || !has(self.podTemplateRef)"
        ),
    }
    return ruled(record("The shape of one place, and their number.", fields), rules)


def _template_ref(description: str) -> Json:
    return record(description, {"name": text("Its name.", minLength=1)}, ["name"])


def claim_spec(description: str, own_keys: tuple[str, ...], **more_fields: Json) -> Json:
    """Returns the schema of a claim's spec. `own_keys` are the keys under karpenter.sh that it may require."""
    fields = {
        "nodeClassRef": _class_ref(),
        "requirements": _node_requirements(own_keys),
        "taints": _taints("Taints that the node keeps."),
        "startupTaints": _taints("Taints that an agent on the node removes. Pods need not tolerate them."),
        "expireAfter": duration("The age at which the node is removed, or Never.", never=True, default="720h"),
        "terminationGracePeriod": duration(
            "The longest that a drain may last. Pods are then deleted despite PodDisruptionBudgets and "
            "do-not-disrupt. Unset, there is no limit."
        ),
    }
    return record(description, fields | more_fields, ["nodeClassRef", "requirements"])


def reserved_key_rules(variable: str, own_keys: tuple[str, ...]) -> dict[str, str]:
    """Returns CEL rules that keep the label key in this variable out of the controller's own labels."""
    return {
        f"the karpenter.sh domain is reserved, apart from {' and '.join(own_keys)}": (
            f"{variable} in {list(own_keys)} || !{variable}.matches('^[^/]*karpenter[.]sh(/|$)')"
        ),
        f"{keys.HOSTNAME} is reserved": f"{variable} != '{keys.HOSTNAME}'",
    }


def _class_ref() -> Json:
    fields = {
        "group": text("Its API group, with no version.", minLength=1, pattern="^[^/]*$"),
        "kind": text("Its kind.", minLength=1),
        "name": text("Its name.", minLength=1),
    }
    return record("The node class, which holds the provider's settings.", fields, list(fields))


def requirements(description: str, own_keys: tuple[str, ...], **more_fields: Json) -> Json:
    fields = {
        "key": ruled(label_key("The label to test."), reserved_key_rules("self", own_keys)),
        "operator": choice("How the label is compared with the values.", OPERATORS),
        "values": array("A list for In and NotIn, or one whole number for a comparison.", {"type": "string"}),
    }
    requirement = record("One test of one label.", fields | more_fields, ["key", "operator"])
    rules = {
        "In needs at least one value": "self.all(r, r.operator != 'In' || (has(r.values) && size(r.values) > 0))",
        "Gt, Lt, Gte and Lte take exactly one whole number, 0 or more": (
            f"self.all(r, !(r.operator in {list(COMPARISONS)})"
            " || (has(r.values) && size(r.values) == 1 && int(r.values[0]) >= 0))"
        ),
    }
    return ruled(array(description, requirement, maxItems=100), rules)


def _node_requirements(own_keys: tuple[str, ...]) -> Json:
    meaning = "How many different values of the label a launch must be able to choose from."
    min_values = integer(meaning, minimum=1, maximum=MOST_MIN_VALUES)
    rules = {
        "In must list at least as many values as its minValues": (
            "self.all(r, r.operator != 'In' || !has(r.minValues) || (has(r.values) && r.minValues <= size(r.values)))"
        ),
    }
    return ruled(requirements("Tests that the node's labels must all pass.", own_keys, minValues=min_values), rules)


def _taints(description: str) -> Json:
    fields = {
        "key": text("The taint's key.", minLength=1, pattern=KEY_PATTERN),
        "value": text("The taint's value.", pattern=KEY_PATTERN),
        "effect": choice("What happens to pods that do not tolerate it.", EFFECTS),
        "timeAdded": timestamp("When it was put on the node."),
    }
    return array(description, record("One taint.", fields, ["key", "effect"]))
