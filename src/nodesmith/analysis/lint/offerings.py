"""Pools whose requirements leave nothing to launch."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from nodesmith.analysis.lint.findings import Path, Problem, nearest
from nodesmith.api import keys
from nodesmith.api.core.selectors import Requirement, one_of
from nodesmith.api.karpenter import ClaimTemplateMeta, NodePool
from nodesmith.cluster.catalogue import InstanceType, canonical
from nodesmith.cluster.offerings import OfferingTable
from nodesmith.inputs.catalogue import InputCatalogue
from nodesmith.planning.launch.diagnosis import NO_TYPES
from nodesmith.planning.launch.templates import NodeTemplate, node_templates
from nodesmith.providers import bundled

_VALUES_SHOWN = 8
_CAPACITY_TYPES = (keys.ON_DEMAND, keys.SPOT, keys.RESERVED)
_NAMES_OF_TYPES = {keys.INSTANCE_TYPE}.union(*(provider.family_labels for provider in bundled.OFFLINE.values()))
_ACCOUNT_LABELS = [key for provider in bundled.OFFLINE.values() for key in provider.account_labels]

Asked = dict[Path, Requirement]


def offering_problems(pool: NodePool, table: OfferingTable, catalogue: InputCatalogue) -> Iterator[Problem]:
    template, missing_labels = pool.spec.template, catalogue.missing_labels
    listed = enumerate(canonical(template.spec.requirements))
    asked: Asked = {("spec", "template", "spec", "requirements", i): requirement for i, requirement in listed}
    for key, value in (template.metadata.labels or {}).items():
        [asked["spec", "template", "metadata", "labels", key]] = canonical([one_of(key, value)])
    yield from (missing_label(path, r.key, table) for path, r in asked.items() if r.key in missing_labels)
    node_template = _launchable_template(pool, asked.values(), table)
    if node_template is None:
        yield _conflict(pool, asked, table)
        return
    for path, requirement in asked.items():
        yield from _unmatched_values(path, requirement, (*catalogue.types, *table.types))
    for key, count in node_template.shortfall(np.flatnonzero(node_template.rows)).items():
        least = node_template.min_values[key]
        path = next(path for path, r in asked.items() if (r.key, r.min_values) == (key, least))
        problem = f"it asks for {least} values of {key}, and the types that the pool allows have {count}"
        yield Problem("MinValues", (*path, "minValues"), problem, f"lower it to {count}, or allow more types")


def _unmatched_values(path: Path, requirement: Requirement, types: Sequence[InstanceType]) -> Iterator[Problem]:
    """Reports mistyped values, which narrow the pool in silence beside one that matches."""
    key, values = requirement.key, requirement.values if requirement.operator == "In" else ()
    if key == keys.CAPACITY_TYPE:
        for value in (value for value in values if value not in _CAPACITY_TYPES):
            fix = f"use {nearest(value, _CAPACITY_TYPES) or ' or '.join(_CAPACITY_TYPES)}"
            yield Problem("UnknownValue", path, f"there is no capacity type {value}", fix)
    elif key in _NAMES_OF_TYPES:
        offered = {type_.name if key == keys.INSTANCE_TYPE else type_.labels.get(key, "") for type_ in types} - {""}
        if offered and (missing := [value for value in values if value not in offered]):
            close = nearest(missing[0], sorted(offered), 0.9)
            fix = f"write {close} for {missing[0]}, if that was meant" if close else "check the spelling"
            yield Problem("ValueNotInCatalogue", path, f"the catalogue has no {', '.join(missing)}", fix)


def missing_label(path: Path, key: str, table: OfferingTable) -> Problem:
    names = {known.rpartition("/")[2]: known for known in sorted((*table.keys, *_ACCOUNT_LABELS))}
    close = nearest(key.rpartition("/")[2], names, 0.9)
    if close and names[close] != key:
        return Problem("UnknownLabel", path, f"no instance type has the label {key}", f"rename it to {names[close]}")
    problem = f"the catalogue lacks the label {key}, so what it selects was not checked"
    return Problem("LabelNotInCatalogue", path, problem, "to check it, pass --instance-types-file-path")


def _launchable_template(
    pool: NodePool, requirements: Iterable[Requirement], table: OfferingTable
) -> NodeTemplate | None:
    """Returns what the pool could launch, if it asked for only this."""
    spec = replace(pool.spec.template.spec, requirements=tuple(requirements))
    template = replace(pool.spec.template, metadata=ClaimTemplateMeta(), spec=spec)
    templates = node_templates(replace(pool, spec=replace(pool.spec, template=template)), table, (), ())
    return next((node_template for node_template in templates if node_template.rows.any()), None)


def _conflict(pool: NodePool, asked: Asked, table: OfferingTable) -> Problem:
    """Names the fewest requirements that still leave nothing."""
    for path in list(asked):
        rest = {other: requirement for other, requirement in asked.items() if other != path}
        if rest and _launchable_template(pool, rest.values(), table) is None:
            asked = rest
    *others, path = asked
    if others:
        problem = f"no instance type meets all of: {'; '.join(map(str, asked.values()))}"
        return Problem(NO_TYPES, path, problem, "relax or remove one of these")
    requirement = asked[path]
    offered = table.column(requirement.key).values if requirement.key in table.keys else []
    return Problem(NO_TYPES, path, f"no instance type meets {requirement}", _other_values(requirement, offered))


def _other_values(requirement: Requirement, offered: Sequence[str | None]) -> str:
    values = sorted(filter(None, offered), key=lambda value: value.zfill(20) if value.isdecimal() else value)
    if values and all(value.isdecimal() for value in values) and requirement.operator != "In":
        return f"change it: the catalogue's values run from {values[0]} to {values[-1]}"
    if 0 < len(values) <= _VALUES_SHOWN:
        return f"choose among {', '.join(values)}"
    close = next(filter(None, (nearest(value, values) for value in requirement.values)), None)
    return f"choose a value that the catalogue has, such as {close}" if close else "relax or remove it"
