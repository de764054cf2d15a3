"""A takeover from a newer Karpenter, whose CRDs take more than ours, on a real control plane."""

import asyncio
import json
from copy import deepcopy

import pytest
from msgspec.structs import replace

from nodesmith.api import keys
from nodesmith.api.aws import ec2
from nodesmith.api.aws.ec2 import EC2_NODE_CLASS
from nodesmith.api.kinds import NODE_CLAIM, NODE_POOL
from nodesmith.api.unstructured import merged
from nodesmith.inputs import load
from nodesmith.providers import bundled
from nodesmith.sim.observer import USER
from tests.providers.aws.test_end_to_end import CLASS_REF, running
from tests.support.aws.ec2_classes import ec2_class
from tests.support.aws.rig import CLUSTER, aws_rig
from tests.support.inputs.sources import plan_of
from tests.support.manifests import deployment, pool

KUBELET = {"cpuManagerPolicy": "static", "maxPods": "vcpus * 10"}
STAMP = {ec2.CLASS_HASH: "1", ec2.CLASS_HASH_VERSION: "v6"}


def widened(crd):
    crd = deepcopy(crd)
    spec = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]
    if crd["spec"]["names"]["kind"] == EC2_NODE_CLASS.name:
        spec["kubelet"] = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    elif crd["spec"]["names"]["kind"] == NODE_POOL.name:
        for part in (spec["template"]["properties"]["spec"], spec["disruption"]):
            part["properties"]["novel"] = {"type": "string"}
    return crd


@pytest.mark.control_plane(crds=list(map(widened, bundled.manifests())))
async def test_only_the_objects_with_such_fields_are_refused(fresh_control_plane, account, tmp_path):
    def pool_of(name, class_name, weight, **template):
        made = pool(name, weight=weight, template={"nodeClassRef": CLASS_REF | {"name": class_name}} | template)
        return merged(made, {"spec": {"disruption": {"novel": "on"}}})

    async def launched():
        return [claim.pool_name for claim in (await api.list(NODE_CLAIM)).items if claim.status.provider_id]

    async def condition(kind, name, type_, status):
        found = (await api.get(kind, name)).status.condition(type_)
        return found and found.status == status and found

    def stored(kind, name, path):
        return plane.kubectl("get", kind.plural, name, f"-ojsonpath={{{path}}}")

    plane, role = fresh_control_plane, account.eks_cluster(CLUSTER).role
    account.add_queue("q")
    newer = merged(ec2_class("newer", role=role, kubelet=KUBELET), {"metadata": {"annotations": STAMP}})
    pools = pool_of("by-class", "newer", 30), pool_of("own", "default", 20, novel="on"), pool_of("plain", "default", 1)
    plane.apply(newer, ec2_class(role=role), *pools, deployment("web", 1, "1"))

    async with running(plane, account, tmp_path / "controller.log") as (api, until):
        assert await until(launched) == ["plain"]
        for kind, name, type_, path in (
            (EC2_NODE_CLASS, "newer", "ValidationSucceeded", "spec.kubelet.cpuManagerPolicy"),
            (NODE_POOL, "by-class", "NodeClassReady", "spec.kubelet.maxPods"),
            (NODE_POOL, "own", "ValidationSucceeded", "spec.template.spec.novel"),
        ):
            found = await until(lambda: condition(kind, name, type_, "False"))  # noqa: B023
            assert (found.reason, path in found.message) == ("UnsupportedField", True)
        assert json.loads(stored(EC2_NODE_CLASS, "newer", ".spec.kubelet")) == KUBELET
        assert [stored(NODE_POOL, "own", f".spec.{part}.novel") for part in ("template.spec", "disruption")] == [
            "on"
        ] * 2
        assert STAMP.items() <= (await api.get(EC2_NODE_CLASS, "newer")).metadata.annotations.items()
        assert keys.POOL_HASH not in (await api.get(NODE_POOL, "own")).metadata.annotations
        plan = plan_of(await asyncio.to_thread(load, kubeconfig=plane.kubeconfig))
        assert [why["object"] for why in plan["unsupported"]] == ["ec2nodeclass/newer", "nodepool/own"]

        await api.patch(EC2_NODE_CLASS, "newer", {"spec": {"kubelet": None}})
        await until(lambda: condition(NODE_POOL, "by-class", "Ready", "True"))
    assert "Traceback" not in (tmp_path / "controller.log").read_text()


async def test_a_refused_class_keeps_its_status_and_its_claims_hashes(account):
    async with aws_rig(account) as rig:
        claim, before = await rig.running(), rig.node_class.status
        await rig.stop()
        for kind, name in ((EC2_NODE_CLASS, "default"), (NODE_CLAIM, claim.name)):
            rig.server.patch(kind, name, {"metadata": {"annotations": STAMP}}, USER)
        # Without its unknown key, the term would select every subnet or none.
        rig.server.patch(EC2_NODE_CLASS, "default", {"spec": {"subnetSelectorTerms": [{"cidr": "10.0.0.0/8"}]}}, USER)
        await rig.start()
        await rig.until(lambda: not rig.node_class.status.is_true("Ready"))
        status = rig.node_class.status
        assert "spec.subnetSelectorTerms[0].cidr" in status.condition("ValidationSucceeded").message
        assert replace(status, conditions=()) == replace(before, conditions=())
        assert all(STAMP.items() <= obj.metadata.annotations.items() for obj in (rig.node_class, rig.latest(claim)))

        await rig.edit_class(subnetSelectorTerms=ec2_class()["spec"]["subnetSelectorTerms"])
        assert rig.provider.drift(rig.latest(claim), rig.node_class) is None
