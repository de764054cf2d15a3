"""Annotations that do not do what their author meant."""

from collections.abc import Iterator
from dataclasses import fields

from msgspec.structs import replace

from nodesmith.analysis.lint.findings import Problem, field_name, nearest
from nodesmith.analysis.lint.unknown_fields import mapping_at, pod_spec_path
from nodesmith.api import keys
from nodesmith.api.karpenter import Disruption, NodePool
from nodesmith.api.meta import Json
from nodesmith.api.pool_settings import PoolSettings, pool_settings
from nodesmith.planning.rules.eviction import protection_period

_OWN = ("metadata", "annotations")
_OLD_PROTECTION = "karpenter.sh/do-not-evict"
_SETTINGS = [keys.OWN_PREFIX + f.name.replace("_", "-") for f in fields(PoolSettings) if f.name != "problems"]
_STATE = [key for key in vars(keys).values() if isinstance(key, str) and key.startswith(keys.OWN_PREFIX)]


def setting_problems(pool: NodePool) -> Iterator[Problem]:
    # One default is worked out from consolidateAfter, which may be at fault itself.
    for complaint in pool_settings(replace(pool, spec=replace(pool.spec, disruption=Disruption()))).problems:
        key, _, problem = complaint.removeprefix("annotation ").partition(": ")
        yield Problem("BadAnnotation", (*_OWN, key), problem, "correct the value, or remove the annotation")
    for key in pool.metadata.annotations:
        if key.startswith("nodesmith.") and key not in (*_SETTINGS, *_STATE):
            close = nearest(key.rpartition("/")[2], (setting.removeprefix(keys.OWN_PREFIX) for setting in _SETTINGS))
            fix = f"rename it to {keys.OWN_PREFIX}{close}" if close else "remove it"
            yield Problem("BadAnnotation", (*_OWN, key), "there is no such setting", fix)
    template = pool.spec.template.metadata
    for path, entries in (
        (("metadata", "labels"), pool.metadata.labels),
        (("spec", "template", "metadata", "labels"), template.labels),
        (("spec", "template", *_OWN), template.annotations),
    ):
        for key in filter(_SETTINGS.__contains__, entries or ()):
            fix = "move it to the pool's own metadata.annotations"
            yield Problem("MisplacedAnnotation", (*path, key), "the setting has no effect here", fix)


def protection_problems(body: Json) -> Iterator[Problem]:
    """Reports a pod that is believed to be protected, and is not."""
    if (spec := pod_spec_path(body)) is None:
        return
    key, home = keys.DO_NOT_DISRUPT, (*spec[:-1], *_OWN)
    text = mapping_at(body, home).get(key)
    if text is None:
        if _OLD_PROTECTION in mapping_at(body, home):
            problem = "it is an older Karpenter's, and protects nothing"
            yield Problem("BadAnnotation", (*home, _OLD_PROTECTION), problem, f"rename it to {key}")
        for path in (_OWN, (*home[:-1], "labels")):
            if key in mapping_at(body, path):
                yield Problem(
                    "MisplacedAnnotation", (*path, key), "it protects no pod here", f"move it to {field_name(home)}"
                )
    elif isinstance(text, str) and text not in ("true", "false") and protection_period(text) is None:
        fix = 'write "true", or a duration such as 30m'
        yield Problem("BadAnnotation", (*home, key), f"{text!r} protects nothing", fix)
