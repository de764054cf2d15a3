"""Stands in for the boot of AL2023 instances: each joins as its user data says, as a Node with no address."""

import asyncio
import base64
import email

import yaml

from nodesmith.api import keys
from nodesmith.api.core.quantity import format_resources
from nodesmith.api.kinds import NODE
from nodesmith.providers.aws.catalogue.offline import ec2_types
from nodesmith.sim.cluster.cloud import MORE_MEMORY


def node_config(user_data):
    parts = email.message_from_bytes(base64.b64decode(user_data)).get_payload()
    return yaml.safe_load(parts[-1].get_payload(decode=True))["spec"]


async def boot_instances(api, account):
    types, joined = {type_.name: type_ for type_ in ec2_types()}, set()
    while True:
        await asyncio.sleep(0.2)
        if waiting := set(account.launched_with) - joined:
            for instance in await asyncio.to_thread(account.instances):
                if (id_ := instance["InstanceId"]) in waiting:
                    await api.create(NODE, _node(instance, account.launched_with[id_], types[instance["InstanceType"]]))
            joined |= waiting


def _node(instance, template, type_):
    id_, zone = instance["InstanceId"], instance["Placement"]["AvailabilityZone"]
    kubelet = node_config(template["UserData"])["kubelet"]
    flag = next(flag for flag in kubelet["flags"] if flag.startswith("--node-labels="))
    labels = dict(pair.split("=") for pair in flag.partition("=")[2].strip('"').split(","))
    labels |= {keys.HOSTNAME: id_, keys.ZONE: zone, keys.INSTANCE_TYPE: type_.name}
    labels |= {key: type_.labels[key] for key in (keys.ARCH, keys.OS)}
    pods = {"pods": kubelet["config"]["maxPods"]}
    more = int(MORE_MEMORY * type_.capacity["memory"])
    sizes = {part: getattr(type_, part) | pods for part in ("capacity", "allocatable")}
    return {
        "metadata": {"name": id_, "labels": labels},
        "spec": {"providerID": f"aws:///{zone}/{id_}", "taints": kubelet["config"]["registerWithTaints"]},
        "status": {part: format_resources(size | {"memory": size["memory"] + more}) for part, size in sizes.items()},
    }
