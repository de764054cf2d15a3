"""The fields of an EC2NodeClass that pick things in the account.

Where a rule says `exists`, one good term is enough: Karpenter is that lenient, and its classes must all be accepted.
"""

from collections.abc import Sequence
from typing import Any

from nodesmith.api.aws import ec2
from nodesmith.api.crds.schema import array, choice, mapping, record, ruled, text
from nodesmith.api.meta import Json


def fields() -> Json:
    return {
        "subnetSelectorTerms": _subnets(),
        "securityGroupSelectorTerms": _security_groups(),
        "amiSelectorTerms": _amis(),
        "capacityReservationSelectorTerms": _reservations(),
        "placementGroupSelector": _placement_group(),
    }


def reservation_fields() -> Json:
    return {
        "id": text("The reservation's ID.", pattern="^cr-[0-9a-z]+$"),
        "ownerID": text("The account that owns it.", pattern="^[0-9]{12}$"),
        "instanceMatchCriteria": choice("Whether instances use it without naming it.", ["open", "targeted"]),
    }


def _subnets() -> Json:
    term = {"id": text("A subnet's ID.", pattern="subnet-[0-9a-z]+"), "tags": _tags()}
    terms = _terms("The subnets in which nodes may be launched.", term, list(term), minItems=1)
    return ruled(terms, _alone("exists", "id", ["tags"]))


def _security_groups() -> Json:
    term = {"id": text("A group's ID.", pattern="sg-[0-9a-z]+"), "name": text("A group's name."), "tags": _tags()}
    terms = _terms("The security groups. A node gets all that match.", term, list(term), minItems=1)
    return ruled(terms, _alone("exists", "id", ["name", "tags"]) | _alone("exists", "name", ["id", "tags"]))


def _amis() -> Json:
    term = {
        "alias": _alias(),
        "id": text("An image's ID.", pattern="ami-[0-9a-z]+"),
        "name": text("An image's name, in which * is a wildcard."),
        "owner": text("An account, self or amazon. Unset, it is self and amazon for a name, and anyone for tags."),
        "ssmParameter": text("The name or ARN of an SSM parameter that holds an image's ID."),
        "tags": _tags(),
    }
    enough = [name for name in term if name != "owner"]
    rules = {
        **_alone("all", "id", ["alias", "name", "owner", "tags"]),
        **_alone("all", "alias", ["id", "name", "owner", "tags"]),
        "an alias must be the only term": "size(self) == 1 || self.all(t, !has(t.alias))",
    }
    return ruled(_terms("The images. The newest that suits an instance type is used.", term, enough, minItems=1), rules)


def _alias() -> Json:
    families, windows = list(ec2.FAMILY_BY_ALIAS), [family.lower() for family in ec2.WINDOWS]
    rules = {
        f"an alias is family@version, where the family is one of {', '.join(families)}": (
            f"self.matches('^({'|'.join(families)})@.+$')"
        ),
        "the only version of a Windows alias is latest": (
            f"!self.matches('^({'|'.join(windows)})@') || self.matches('^[^@]*@latest(@|$)')"
        ),
    }
    return ruled(text("An image made for EKS, such as al2023@v20250915 or bottlerocket@latest.", maxLength=30), rules)


def _reservations() -> Json:
    term = reservation_fields() | {"tags": _tags()}
    terms = _terms("The capacity reservations that nodes may use.", term, ["id", "instanceMatchCriteria", "tags"])
    return ruled(terms, _alone("exists", "id", ["instanceMatchCriteria", "ownerID", "tags"]))


def _placement_group() -> Json:
    by = {"id": text("Its ID.", pattern="^pg-[0-9a-z]+$"), "name": text("Its name.", minLength=1)}
    rules = {"set either name or id, and not both": "has(self.name) != has(self.id)"}
    return ruled(record("The placement group in which nodes are launched.", by), rules)


def _terms(description: str, term: Json, enough: Sequence[str], **keywords: Any) -> Json:
    terms = array(description, record("One term. All its fields must match.", term), maxItems=30, **keywords)
    return ruled(terms, {f"each term needs one of {', '.join(enough)}": f"self.all(t, {_any_of(enough)})"})


def _alone(macro: str, name: str, others: Sequence[str]) -> dict[str, str]:
    message = f"a term with {name} cannot also have {' or '.join(others)}"
    return {message: f"self.{macro}(t, !has(t.{name}) || !({_any_of(others)}))"}


def _any_of(names: Sequence[str]) -> str:
    return " || ".join(f"has(t.{name})" for name in names)


def _tags() -> Json:
    tags = mapping("Tags that must all be there. The value * stands for any.", {"type": "string"}, maxProperties=20)
    return ruled(tags, {"a tag's key and value cannot be empty": "!self.exists(k, k == '' || self[k] == '')"})
