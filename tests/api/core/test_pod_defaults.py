import pytest

from nodesmith.api import kinds
from nodesmith.api.core.pod_defaults import with_defaults
from tests.support import manifests as m


def spec_of(*sizes, **more):
    return {"containers": [{"name": "main", "resources": size} for size in sizes], **more}


def cpu(request=None, limit=None):
    return {side: {"cpu": amount} for side, amount in (("requests", request), ("limits", limit)) if amount}


def under(spec, *ranges, runtime=None):
    typed = [m.typed(kinds.LIMIT_RANGE, found) for found in ranges]
    return with_defaults(spec, typed, runtime and m.typed(kinds.RUNTIME_CLASS, runtime))


@pytest.mark.parametrize(
    ("own", "rule", "request_", "limit"),
    [
        (cpu(), {"defaultRequest": "1", "default": "2"}, "1", "2"),
        (cpu(), {"default": "2"}, "2", "2"),
        (cpu(), {"max": "4", "min": "1"}, "4", "4"),
        (cpu(), {"min": "1"}, "1", None),
        (cpu(limit="3"), {"defaultRequest": "1"}, "3", "3"),
        (cpu("100m"), {"defaultRequest": "1", "default": "2"}, "100m", "2"),
    ],
)
def test_a_container_gets_what_it_does_not_state(own, rule, request_, limit):
    limits = m.limit_range(**{name: {"cpu": amount} for name, amount in rule.items()})
    result = under(spec_of(own, initContainers=[{"resources": own}]), limits)
    for container in (*result["containers"], *result["initContainers"]):
        assert [container["resources"][side].get("cpu") for side in ("requests", "limits")] == [request_, limit]
    assert under(result, limits) == result


SIDECAR = {"restartPolicy": "Always", "resources": cpu("1", "1")}
INIT = {"resources": cpu("2", "2")}


@pytest.mark.parametrize(
    ("spec", "rule", "refusal"),
    [
        (spec_of(cpu("700m")), {"default": {"cpu": "500m"}}, "requests 700m cpu, which is above its limit of 500m"),
        (spec_of(cpu("100m")), {"min": {"cpu": "200m"}}, "must request 200m cpu or more"),
        (spec_of(cpu("1", "3")), {"max": {"cpu": "2"}}, "must have a limit of 2 cpu or less"),
        (spec_of(cpu("1", "2")), {"max": {"cpu": "2"}, "min": {"cpu": "1"}}, None),
        (spec_of(cpu("1", "1600m")), {"maxLimitRequestRatio": {"cpu": 1.5}}, "at most 1.5 times"),
        (spec_of(cpu("1", "1500m")), {"maxLimitRequestRatio": {"cpu": 1.5}}, None),
        (spec_of(cpu("1", "2"), cpu("1", "2")), {"type": "Pod", "max": {"cpu": "3"}}, "the pod must have a limit"),
        (spec_of(cpu("1")), {"type": "Pod", "max": {"cpu": "3"}}, "the pod must have a limit"),
        (spec_of(cpu("1", "1"), initContainers=[INIT, SIDECAR]), {"type": "Pod", "max": {"cpu": "2"}}, None),
        (spec_of(cpu("1", "1"), initContainers=[SIDECAR, INIT]), {"type": "Pod", "max": {"cpu": "2"}}, "the pod"),
        (spec_of(cpu("9")), {"type": "PersistentVolumeClaim", "max": {"storage": "1Gi"}}, None),
    ],
)
def test_a_pod_outside_the_range_is_refused(spec, rule, refusal):
    if refusal is None:
        assert under(spec, m.limit_range(**rule))["containers"][0]["resources"]["requests"]
        return
    with pytest.raises(ValueError, match=f"under LimitRange limits, .*{refusal}"):
        under(spec, m.limit_range(**rule))


def test_a_runtime_adds_its_nodes_and_overhead_and_refuses_a_contrary_selector():
    scheduling = {"nodeSelector": {"runtime": "kata"}, "tolerations": [{"key": "kata", "operator": "Exists"}]}
    kata = m.runtime_class("kata", scheduling=scheduling, overhead={"podFixed": {"cpu": "250m"}})
    result = under(spec_of({}, nodeSelector={"team": "a"}, tolerations=[{"key": "a"}]), runtime=kata)
    assert (result["nodeSelector"], result["overhead"]) == ({"team": "a", "runtime": "kata"}, {"cpu": "250m"})
    assert [toleration["key"] for toleration in result["tolerations"]] == ["a", "kata"]
    assert under(result, runtime=kata) == result
    with pytest.raises(ValueError, match="selects runtime=kata, and the pod runtime=runc"):
        under(spec_of({}, nodeSelector={"runtime": "runc"}), runtime=kata)
