"""Folders as a GitOps repository has them."""

import pytest

from nodesmith.api import kinds
from nodesmith.files.errors import InputError
from nodesmith.files.streams import files_of
from nodesmith.files.yaml_documents import dump_documents
from nodesmith.inputs import load
from tests.support import manifests as m
from tests.support.sim.simulating import run, write_small_catalogue


def loaded(folder, files):
    for name, text in files.items():
        (path := folder / "repo" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text if isinstance(text, str) else dump_documents([text]))
    return load(list(files_of([folder / "repo"], recursive=True)), catalogue=write_small_catalogue(folder))


def test_what_is_no_manifest_is_named_and_left_out(tmp_path):
    source = loaded(
        tmp_path,
        {
            "base/web.yaml": m.deployment("web", 3),
            "base/policy.json": '{"Version": "2012-10-17"}',
            "prod/kustomization.yaml": "patches: [{path: smaller.yaml}]\npatchesStrategicMerge: [../ops.yaml]",
            "prod/smaller.yaml": m.deployment("web", 1),
            "ops.yaml": "- {op: remove, path: /spec}",
            "chart/Chart.yaml": "apiVersion: v2\nname: shop",
            "chart/templates/web.yaml": "{{- if .Values.web }}\nkind: Deployment\n{{- end }}",
        },
    )
    assert len(source.all(kinds.POD)) == 3
    others, charts, patches = (text.replace(f"{tmp_path}/repo/", "") for text in source.omissions)
    assert others.endswith("left out: base/policy.json, chart/Chart.yaml, prod/kustomization.yaml")
    assert charts.startswith("the templates of the chart chart are left out")
    assert patches.endswith("`kubectl kustomize` to -f -: ops.yaml, prod/smaller.yaml")


def test_a_broken_file_stops_a_folder_only_if_it_is_meant_as_a_manifest(tmp_path):
    others = {".github/ci.yml": "run: |\n  cat << EOF\nimages:\nEOF\n  fi\n", "tsconfig.json": '{"a": 1 /* b */}}'}
    source = loaded(tmp_path, {"web.yaml": m.deployment("web", 3)} | others)
    assert len(source.all(kinds.POD)) == 3
    assert [name in text for name, text in zip(others, source.omissions, strict=True)] == [True, True]
    with pytest.raises(InputError, match=r"ci\.yml:\d+: not valid YAML"):
        load([tmp_path / "repo/.github/ci.yml"])
    for name, text in (("db.yaml", "# db\nkind: Job\nspec: ["), ("db.json", '{\n  "kind": "Job",\n  "spec": [')):
        with pytest.raises(InputError, match=rf"{name}:\d+: "):
            loaded(tmp_path, {name: text})


def test_a_workload_that_a_folder_has_twice_is_named(tmp_path):
    source = loaded(tmp_path, {"dev/web.yaml": m.deployment("web", 1), "prod/web.yaml": m.deployment("web", 4)})
    assert len(source.all(kinds.POD)) == 4
    assert source.omissions[0].endswith("only the last of each counts: Deployment default/web")


def test_an_object_that_lacks_its_kind_or_a_file_that_was_named_is_still_an_error(tmp_path):
    with pytest.raises(InputError, match=r"web\.yaml:1: not a Kubernetes object: kind is missing"):
        loaded(tmp_path, {"web.yaml": "apiVersion: apps/v1\nmetadata: {name: web}", "values.yaml": "a: 1"})
    with pytest.raises(InputError, match=r"values\.yaml:1: not a Kubernetes object"):
        load([tmp_path / "repo/values.yaml"])


def test_a_simulation_takes_the_last_of_two_pods_and_explains_a_variable(tmp_path):
    outcome = run(tmp_path, m.pool(), m.pod("web", "1"), m.pod("web", "3"), span="2m")
    assert [node.instance_type for node in outcome.nodes] == ["s4"]
    with pytest.raises(InputError, match="substitute its variables first"):
        run(tmp_path, m.pool(), m.deployment("${APP}", 1))
