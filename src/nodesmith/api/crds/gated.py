"""Overlays and capacity buffers, which count only while their feature gate is on."""

from nodesmith.api import kinds
from nodesmith.api.buffer import ACTIVE_CAPACITY
from nodesmith.api.core.quantity import CPU, EPHEMERAL_STORAGE, MEMORY, PODS
from nodesmith.api.crds.schema import (
    column,
    condition_path,
    conditions,
    definition,
    integer,
    record,
    resources,
    ruled,
    text,
)
from nodesmith.api.crds.template import CLAIM_MAY_USE, requirements
from nodesmith.api.karpenter import READY
from nodesmith.api.meta import Json

_FRACTION = r"(\.[0-9]+)?"
_AMOUNT = r"[0-9]*\.?[0-9]+"


def node_overlay() -> Json:
    status = {"conditions": conditions("Whether the overlay is in force, and if not, why.")}
    fields = {"spec": _overlay_spec(), "status": record("What the controller has observed.", status)}
    columns = [
        column("Ready", condition_path(READY)),
        column("Age", ".metadata.creationTimestamp", "date"),
        column("Weight", ".spec.weight", "integer", wide=True),
    ]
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
        *(
            column(f"Conditions{part.title()}", f".status.conditions[*].{part}")
            for part in ("type", "status", "reason")
        ),
        column("Age", ".metadata.creationTimestamp", "date"),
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
