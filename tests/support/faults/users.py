"""What users, and a cloud that works, do to a cluster."""

import asyncio
from contextlib import suppress

from nodesmith.api import keys, kinds
from nodesmith.api.kinds import DEPLOYMENT, STATEFUL_SET
from nodesmith.kube.port import Refused
from nodesmith.sim.cluster.cloud import SPOT_NOTICE_SECONDS
from nodesmith.sim.observer import USER
from tests.support import manifests as m
from tests.support.faults.layout import FOREIGN

_KINDS = {"Deployment": DEPLOYMENT, "StatefulSet": STATEFUL_SET, "Job": kinds.JOB}


class RandomUserActions:
    """The edits that users make at random. Their methods' names are printed in the trace."""

    def __init__(self, cluster, layout, random, trace):
        self.cluster, self.layout, self.random, self.trace = cluster, layout, random, trace
        self.unhealthy_for_good, self._webhooks = set(), []

    def act(self):
        weights = {
            self.scale: 8,
            self.roll_out: 2,
            self.add_app: 3,
            self.delete_app: 1,
            self.delete_pod: 1,
            self.delete_node: 2,
            self.interrupt: 2,
            self.edit_template: 3,
            self.edit_budget: 1,
            self.protect: 1,
            self.fail_probe: 1,
            self.pause: 1.5,
            self.resume: 1,
            self.publish_image: 1,
            self.add_daemon: 0.5,
            self.update_daemons: 1,
            self.fill_limit: 1,
            self.refuse_pods: 1,
            self.enlarge_pods: 1,
            self.sicken_for_good: 0.7,
        }
        action = self.random.choices(list(weights), list(weights.values()))[0]
        if what := action():
            self.trace.count(f"user: {action.__name__}", what)

    def scale(self):
        if app := self._app("Deployment", "StatefulSet"):
            replicas = self.random.choice([0, 1, 1, 2, 3, 4, 6, 8])
            self.cluster.scale(app.name, replicas, _KINDS[app.kind])
            return f"{app.name} to {replicas}"
        return None

    def roll_out(self):
        if app := self._app("Deployment", "StatefulSet"):
            if app.kind == "Deployment":  # slowly enough for the controller to plan in the middle of it
                self.cluster.server.patch(DEPLOYMENT, f"default/{app.name}", {"spec": {"minReadySeconds": 90}}, USER)
            self.cluster.restart(app.name, _KINDS[app.kind])
        return app and app.name

    def add_app(self, kind=None):
        manifests = self.layout.new_app(kind)
        with suppress(Refused):  # admission may refuse a pod that has no workload to try again
            self.cluster.apply(*manifests)
        self.trace.show(manifests)
        return manifests[0]["metadata"]["name"]

    def delete_app(self):
        if app := self._app(*_KINDS):
            self.cluster.delete(_KINDS[app.kind], app.name)
        return app and app.name

    def delete_pod(self):
        if pod := self._any(kinds.POD):
            self.cluster.delete(kinds.POD, pod.key)
        return pod and pod.key

    def delete_node(self):
        kind = self.random.choice([kinds.NODE, kinds.NODE_CLAIM])
        if obj := self._any(kind):
            self.cluster.delete(kind, obj.key)
        return obj and obj.key

    def interrupt(self):
        if machine := self._pick([m for m in self.cluster.provider.machines.values() if not m.stopping]):
            is_spot = machine.offering.capacity_type == keys.SPOT
            self.cluster.provider.interrupt(machine.instance.provider_id, SPOT_NOTICE_SECONDS if is_spot else 0)
        return machine and machine.node_name

    def edit_template(self):
        labels = {"revision": str(self.random.randrange(3))}
        return self._edit_pool({"template": {"metadata": {"labels": labels}}})

    def edit_budget(self):
        return self._edit_pool({"disruption": {"budgets": [{"nodes": self.random.choice(["0", "1", "100%"])}]}})

    def protect(self):
        kind = self.random.choice([kinds.NODE, kinds.POD])
        if obj := self._any(kind):
            value = None if keys.DO_NOT_DISRUPT in obj.metadata.annotations else "true"
            self.cluster.server.patch(kind, obj.key, {"metadata": {"annotations": {keys.DO_NOT_DISRUPT: value}}}, USER)
        return obj and obj.key

    def fail_probe(self):
        if pod := self._pick([pod for pod in self.cluster.all(kinds.POD) if pod.ready]):
            self.cluster.kubelets.set_ready(pod.key, False)
        return pod and pod.key

    def pause(self):
        pool, seconds = self._pick(["", *self.layout.pools]), self._pick([None, 30, 600])
        self.cluster.pause(pool, seconds)
        return f"{pool or 'all'} for {seconds}"

    def resume(self):
        self.cluster.resume()
        return "all"

    def publish_image(self):
        cloud = self.cluster.provider
        cloud.image, cloud.image_is_broken = f"{cloud.image}i", self.random.random() < 0.5
        return f"{cloud.image}, broken: {cloud.image_is_broken}"

    def add_daemon(self):
        self.cluster.apply(m.daemon_set("late", self._pick(["100m", "300m"])))
        return "late"

    def update_daemons(self):
        for daemons in (found := self.cluster.all(kinds.DAEMON_SET)):
            self.cluster.restart(daemons.key, kinds.DAEMON_SET)
        return [daemons.name for daemons in found]

    def fill_limit(self):
        """Sets a pool's limit to exactly what it has."""
        claims = [claim for claim in self.cluster.all(kinds.NODE_CLAIM) if claim.status.capacity and not claim.deleting]
        if (name := self._pick([claim.pool_name for claim in claims if claim.pool_name in self.layout.pools])) is None:
            return None
        sizes = [int(claim.status.capacity["cpu"]) for claim in claims if claim.pool_name == name]
        limit = self._pick([{"cpu": sum(sizes)}, {"nodes": len(sizes)}])
        self.cluster.server.patch(kinds.NODE_POOL, name, {"spec": {"limits": limit}}, USER)
        return f"{name} {limit}"

    def refuse_pods(self):
        return self._admit_otherwise(self.cluster.webhooks.refuse)

    def enlarge_pods(self):
        cpu = self._pick(["1500m", "3"])
        return self._admit_otherwise(lambda target: self.cluster.webhooks.enlarge({"cpu": cpu}, target))

    def _admit_otherwise(self, begin):
        app, seconds = self._pick([None, self._app(*_KINDS)]), self._pick([40, 200, 900])
        self._webhooks.append(end := begin(app and (_KINDS[app.kind], f"default/{app.name}")))
        asyncio.get_running_loop().call_later(seconds, self._end_webhook, end)
        return f"{app.name if app else 'all'} for {seconds}s"

    def _end_webhook(self, end):
        if end in self._webhooks:
            self._webhooks.remove(end)
            end()

    def sicken_for_good(self):
        nodes, status = self.cluster.nodes, self._pick(["False", "Unknown"])
        node = self._any(kinds.NODE)
        if node is None or not nodes.can_set_unhealthy(node.name, "Ready"):
            return None
        nodes.set_unhealthy(node.name, "Ready", status)
        self.unhealthy_for_good.add(node.name)
        return f"{node.name} is {status}"

    def fix_what_is_left(self):
        """Nodes that start no pod, a webhook that is down, and a pause without end, are the user's to deal with."""
        for end in list(self._webhooks):
            self._end_webhook(end)
        self.cluster.provider.image_is_broken = False
        self.cluster.kubelets.broken_nodes.clear()
        self.cluster.kubelets.fix_image("")  # starts the pods that have stalled
        self.cluster.resume()

    def end_expiry(self):
        """Nodes that keep expiring would never let the cluster go quiet."""
        for pool in self.cluster.all(kinds.NODE_POOL):
            patch = {"spec": {"template": {"spec": {"expireAfter": "Never"}}}}
            self.cluster.server.patch(kinds.NODE_POOL, pool.name, patch, USER)

    def resize_all(self, replicas):
        """`replicas` is a function of the present number."""
        for kind in (DEPLOYMENT, STATEFUL_SET):
            for workload in self.cluster.all(kind):
                self.cluster.scale(workload.key, replicas(workload.spec.replicas), kind)

    def _edit_pool(self, spec):
        name = self._pick(list(self.layout.pools))
        self.cluster.server.patch(kinds.NODE_POOL, name, {"spec": spec}, USER)
        return f"{name} {spec}"

    def _app(self, *kind_names):
        apps = [app for app in self.layout.apps.values() if app.kind in kind_names]
        return self._pick([app for app in apps if self.cluster.get(_KINDS[app.kind], f"default/{app.name}")])

    def _any(self, kind):
        return self._pick([obj for obj in self.cluster.all(kind) if obj.name != FOREIGN and not obj.deleting])

    def _pick(self, items):
        return self.random.choice(items) if items else None
