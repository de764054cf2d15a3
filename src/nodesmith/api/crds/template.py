"""The schema of what a pool's template and a claim have in common. Overlays share the requirements."""

from nodesmith.api import keys
from nodesmith.api.core.names import KEY_PATTERN
from nodesmith.api.core.selectors import COMPARISONS
from nodesmith.api.crds.schema import array, choice, duration, integer, label_key, record, ruled, text, timestamp
from nodesmith.api.meta import Json
from nodesmith.api.validation import EFFECTS, MOST_MIN_VALUES, OPERATORS

POOL_MAY_USE = (keys.CAPACITY_TYPE,)
CLAIM_MAY_USE = (keys.CAPACITY_TYPE, keys.NODE_POOL)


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
    min_values = integer(
        "How many different values of the label a launch must be able to choose from.",
        minimum=1,
        maximum=MOST_MIN_VALUES,
    )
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
