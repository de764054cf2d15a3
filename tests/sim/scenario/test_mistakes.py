"""A mistake in a scenario is refused before the run, with its file and line."""

import pytest

from nodesmith.files.errors import InputError
from nodesmith.files.yaml_documents import dump_documents
from nodesmith.sim.run import simulate
from tests.support import manifests as m
from tests.support.sim.simulating import write_small_catalogue

HEAD = "apiVersion: nodesmith.dev/v1alpha1\nkind: Scenario\nspec:\n"
NODE = "nodes:\n- nodePool: default\n  instanceType: s2\n"
DELETE = "- delete: {target: deployment/web}\n"
BAD_TIME = "{spec: {template: {metadata: {annotations: {nodesmith.dev/run-time: soon}}}}}"


def refusal(folder, text):
    (folder / "objects.yaml").write_text(dump_documents([m.node_class(), m.pool(), m.deployment("web", 2, "1")]))
    (folder / "scenario.yaml").write_text(text)
    with pytest.raises(InputError) as caught:
        simulate([folder], catalogue=write_small_catalogue(folder), on_progress=lambda share: pytest.fail("it ran"))
    return str(caught.value).removeprefix(f"{folder}/")


@pytest.mark.parametrize(
    ("spec", "line", "words"),
    [
        ("steps:\n- at: 1m\n  scael: {}", 3, "spec.steps[0].scael: unknown step; did you mean scale?"),
        ("steps:\n- explode: {}", 2, "unknown step; the choices are at, every, times, apply"),
        ("steps:\n- scale:\n    target: deployment/web\n    replica: 1", 4, "unknown field; did you mean replicas?"),
        ("wrold: {}", 1, "did you mean world?"),
        ("steps:\n- scale: {target: deployment/web}", 2, "replicas is required"),
        ("steps:\n- scale: {target: deployment/web, replicas: -1}", 2, "replicas: it must be 0 or more"),
        ("steps:\n- scale: {target: deployment/web, replicas: [1, 2]}", 2, "needs `every`"),
        ("steps:\n- at: 1m", 2, "exactly one action, and this has none"),
        ("steps:\n- interrupt: {}\n  shortage: {}", 2, "interrupt and shortage"),
        ("steps:\n- interrupt: {}\n  at: 90", 3, "'90' is not a duration"),
        ("steps:\n- interrupt: {}\n  at: -1m", 3, "is negative"),
        ("steps:\n- interrupt: {}\n  times: 2", 3, "needs `every`"),
        ("steps:\n- interrupt: {}\n  every: 1ms", 2, "limit of 100,000"),
        ("steps:\n- rollout:\n    target: deployment/wbe", 3, "no Deployment default/wbe at that time; did you mean"),
        ("steps:\n- rollout: {target: deployment/shop/web}", 2, "did you mean deployment/default/web?"),
        ("steps:\n- rollout: {target: web}", 2, "not KIND/NAME"),
        ("steps:\n- rollout: {target: nodepool/default}", 2, "not a NodePool"),
        ("steps:\n- at: 5h\n  rollout: {target: deployment/api}", 3, "no Deployment default/api"),
        (f"steps:\n- at: 2m\n  rollout: {{target: deployment/web}}\n{DELETE}", 3, "no Deployment default/web"),
        (f"steps:\n{DELETE}  every: 1m", 2, "no Deployment default/web"),
        (f"steps:\n- delete: {{target: ns/default}}\n{DELETE}", 3, "no Deployment default/web"),
        ("steps:\n- patch: {target: deployment/web, merge: {spec: {replicas: many}}}", 2, "spec.replicas"),
        ("steps:\n- patch: {target: nodepool/default, merge: {spec: {limits: {cpu: lots}}}}", 2, "not a quantity"),
        ("steps:\n- apply: {file: gone.yaml}", 2, "a relative path starts at the scenario's folder"),
        ("steps:\n- apply: {file: scenario.yaml}", 2, "cannot apply a Scenario"),
        ("steps:\n- apply: {}", 2, "needs a file or objects"),
        ("steps:\n- apply:\n    objects:\n    - {apiVersion: v1, kind: Pod, metadata: {name: p}}", 4, "containers"),
        ("steps:\n- shortage: {zone: zd}", 2, "no zone zd; the choices are za, zb, zc"),
        ("steps:\n- shortage: {nodePool: other}", 2, "no NodePool other"),
        ("steps:\n- interrupt: {node: node-9}", 2, "no node at the start named node-9"),
        ("steps:\n- breakImage: {image: paus}", 2, "no workload with the image paus"),
        ("steps:\n- lateTaint: {key: a b}", 2, "lateTaint"),
        ("steps:\n- replay: {file: gone.csv}", 2, "there is no"),
        ("steps:\n- replay:\n    file: t.csv\n    template: {nodeSelector: {a: b}}", 4, "only metadata and spec"),
        ("steps:\n- replay:\n    file: t.csv\n    template: {spec: 3}", 4, "template.spec: expected a mapping"),
        ("steps:\n- replay:\n    file: t.csv\n    template: {spec: {containers: []}}", 4, "leave this out"),
        ("steps:\n- patch: {target: deployment/web, merge: {metadata: 3}}", 2, "metadata: expected a mapping"),
        (f"steps:\n- patch: {{target: deployment/web, merge: {BAD_TIME}}}", 2, "run-time: 'soon' is not a duration"),
        ("duration: 0s", 1, "more than 0s"),
        ("start: 2026-01-06T12:00:00", 1, "needs a time zone"),
        ("start: 9999-12-31T23:59:59Z", 1, "a year before 9000"),
        ("world:\n  allocatable: {s3: {cpu: 1}}", 2, "no instance type s3"),
        ("world:\n  allocatable: {s2: {cpu: some}}", 2, "not a quantity"),
        ("world:\n  startupTaintsByKey: {agent: 1m}", 2, "no startup taint agent"),
        ("nodes:\n- instanceType: s2\n  nodePool: other", 3, "no NodePool other"),
        (f"{NODE}  zone: zd", 4, "no zone zd"),
        (f"{NODE}  capacityType: reserved", 4, "no capacity type reserved"),
        (f"{NODE}  name: Big Node", 2, "metadata.name"),
        (f"{NODE}  pods: {{deployment/api: 1}}", 4, "no Deployment default/api"),
        (f"{NODE}  pods: {{deployment/web: 2}}", 4, "ask for 2 cpu or more, and it has 1900m"),
        (f"{NODE}  count: 3\n  pods: {{deployment/web: 1}}", 5, "more pods are placed than the 2"),
    ],
)
def test_a_mistake_in_the_spec(tmp_path, spec, line, words):
    message = refusal(tmp_path, HEAD + "".join(f"  {row}\n" for row in spec.splitlines()))
    assert message.startswith(f"scenario.yaml:{3 + line}: ")
    assert words in message


@pytest.mark.parametrize("version", ["nodesmith.dev/v2", "v1alpha1"])
def test_an_unknown_version_is_refused_before_its_fields_are_read(tmp_path, version):
    message = refusal(tmp_path, f"kind: Scenario\napiVersion: {version}\nspec: {{novelty: 1}}")
    assert (
        message
        == f"scenario.yaml:2: Scenario: apiVersion: {version} is unknown; this release reads nodesmith.dev/v1alpha1"
    )


def test_two_scenarios(tmp_path):
    assert "scenario.yaml:5: Scenario: a run takes one Scenario" in refusal(tmp_path, f"{HEAD}---\n{HEAD}")
