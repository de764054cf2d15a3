"""Reads a pod's needs from its spec, with its requests summed as kube-scheduler sums them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import msgspec

from nodesmith.api.core.pods import (
    Affinity,
    Container,
    ContainerStatus,
    NodeSelector,
    NodeSelectorTerm,
    PodAffinityTerm,
    PodSpec,
    PodStatus,
    PreferredPodTerm,
    TopologySpreadConstraint,
)
from nodesmith.api.core.quantity import CPU, MEMORY, PODS, Resources, add_resources, parse_resources, raise_resources
from nodesmith.api.core.selectors import LabelSelector, Requirement, equalities
from nodesmith.api.meta import ObjectMeta
from nodesmith.cluster.features import feature_filters
from nodesmith.cluster.needs import (
    NODE_NAME,
    Constraints,
    DomainCountQuery,
    HostPort,
    NodeFilter,
    PodNeeds,
    PodSelector,
    Spread,
    SpreadScope,
    Term,
)

NODE_SELECTOR = "nodeSelector"
NODE_AFFINITY = "node affinity"
REMEMBERED = 20_000
_NO_AFFINITY = Affinity()
_POD_LEVEL = (CPU, MEMORY, "hugepages-")


class NeedsReader:
    """Reads pods' needs from their specs. It remembers its answers, since replicas ask the same question."""

    def __init__(self) -> None:
        self._answers: dict[tuple[bytes, tuple[NodeFilter, ...]], PodNeeds] = {}
        self._encode = msgspec.msgpack.Encoder().encode

    def forget_beyond(self, most: int) -> None:
        """Forgets all answers if there are more than so many, or those of past rollouts would pile up."""
        if len(self._answers) > most:
            self._answers.clear()

    def read(
        self,
        meta: ObjectMeta,
        spec: PodSpec,
        status: PodStatus,
        volumes: tuple[NodeFilter, ...] = (),
        daemon_set: str = "",
    ) -> PodNeeds:
        """Returns the pod's needs. `daemon_set` is the key of its DaemonSet, if it has one."""
        sizes = spec.containers, spec.init_containers, spec.resources, spec.overhead, spec.host_network, spec.host_users
        resizing = status.container_statuses, status.init_container_statuses, status.condition("PodResizePending")
        granted = spec.resources and (status.resources, status.allocated_resources)
        places = spec.node_selector, spec.affinity, spec.tolerations, spec.topology_spread_constraints
        own_labels = [meta.labels.get(key) for key in _own_label_keys(spec)]
        question = self._encode((meta.namespace, own_labels, sizes, resizing, granted, places, daemon_set)), volumes
        needs = self._answers.get(question)
        if needs is None:
            self.forget_beyond(REMEMBERED)
            needs = self._answers[question] = _read(meta, spec, status, volumes, daemon_set)
        return needs


def selector_filter(source: str, selector: NodeSelector) -> NodeFilter:
    # An empty term matches no node.
    return NodeFilter(source, tuple(term for term in map(_term, selector.node_selector_terms) if term))


def _read(
    meta: ObjectMeta, spec: PodSpec, status: PodStatus, volumes: tuple[NodeFilter, ...], daemon_set: str
) -> PodNeeds:
    affinity = spec.affinity
    filters = [NodeFilter(NODE_SELECTOR, (equalities(spec.node_selector),))] if spec.node_selector else []
    first_choices = []
    if affinity.node_affinity.required is not None:
        filters.append(selector_filter(NODE_AFFINITY, affinity.node_affinity.required))
        first_choices = [NodeFilter(NODE_AFFINITY, (term,)) for term in filters[-1].terms[:-1]]
    matches = tuple(_pod_match(term, meta) for term in affinity.pod_affinity.required)
    together = tuple(DomainCountQuery(term.topology_key, matches) for term in affinity.pod_affinity.required)
    required = Constraints(
        filters=(*filters, *volumes, *feature_filters(spec)),
        affinity=(together,) if together else (),
        anti_affinity=tuple(_query(term, meta, repels=True) for term in affinity.pod_anti_affinity.required),
        spreads=_spreads("DoNotSchedule", meta, spec, filters),
    )
    return PodNeeds(
        requests=tuple(sorted(pod_requests(spec, status).items())),
        tolerations=spec.tolerations,
        ports=tuple(_host_ports(spec, daemon_set)),
        required=required,
        first_choices=tuple(first_choices),
        preferences=tuple(_preferences(meta, spec, filters)),
    )


def _preferences(meta: ObjectMeta, spec: PodSpec, filters: Sequence[NodeFilter]) -> Iterator[Constraints]:
    def heaviest_first(terms: Iterable[PreferredPodTerm], repels: bool = False) -> list[DomainCountQuery]:
        return [_query(term.pod_affinity_term, meta, repels) for term in sorted(terms, key=lambda term: -term.weight)]

    for query in heaviest_first(spec.affinity.pod_affinity.preferred):
        yield Constraints(affinity=((query,),))
    for query in heaviest_first(spec.affinity.pod_anti_affinity.preferred, repels=True):
        yield Constraints(anti_affinity=(query,))
    for preferred in sorted(spec.affinity.node_affinity.preferred, key=lambda term: -term.weight):
        if term := _term(preferred.preference):
            yield Constraints(filters=(NodeFilter("preferred node affinity", (term,)),))
    for spread in _spreads("ScheduleAnyway", meta, spec, filters):
        yield Constraints(spreads=(spread,))


def _term(term: NodeSelectorTerm) -> Term:
    return (*term.match_expressions, *(Requirement(NODE_NAME, r.operator, r.values) for r in term.match_fields))


def _host_ports(spec: PodSpec, daemon_set: str) -> Iterator[HostPort]:
    for container in (*filter(is_sidecar, spec.init_containers), *spec.containers):
        for port in container.ports:
            if number := port.host_port or (port.container_port if spec.host_network else 0):
                address = "" if port.host_ip == "0.0.0.0" else port.host_ip
                yield HostPort(number, port.protocol or "TCP", address, daemon_set)


def _own_label_keys(spec: PodSpec) -> list[str]:
    """The keys by which the pod's selectors refer to its own labels."""
    found = [key for constraint in spec.topology_spread_constraints for key in constraint.match_label_keys]
    if spec.affinity != _NO_AFFINITY:
        for rules in (spec.affinity.pod_affinity, spec.affinity.pod_anti_affinity):
            for term in (*rules.required, *(preferred.pod_affinity_term for preferred in rules.preferred)):
                found += (*term.match_label_keys, *term.mismatch_label_keys)
    return found


def _label_term(
    selector: LabelSelector | None, own: Mapping[str, str], same: Iterable[str], different: Iterable[str] = ()
) -> Term | None:
    if selector is None:
        return None
    # The API server has merged these in for a pod, but not for a template.
    merged = [Requirement(key, "In", (own[key],)) for key in same if key in own]
    merged += [Requirement(key, "NotIn", (own[key],)) for key in different if key in own]
    return tuple(dict.fromkeys((*selector.requirements, *merged)))


def _pod_match(term: PodAffinityTerm, meta: ObjectMeta, repels: bool = False) -> PodSelector:
    labels = _label_term(term.label_selector, meta.labels, term.match_label_keys, term.mismatch_label_keys)
    if term.namespace_selector is None:
        return PodSelector(labels, term.namespaces or (meta.namespace,))
    return PodSelector(labels, term.namespaces, term.namespace_selector.requirements, repels)


def _query(term: PodAffinityTerm, meta: ObjectMeta, repels: bool) -> DomainCountQuery:
    return DomainCountQuery(term.topology_key, (_pod_match(term, meta, repels),))


def _spreads(strength: str, meta: ObjectMeta, spec: PodSpec, filters: Sequence[NodeFilter]) -> tuple[Spread, ...]:
    constraints = [c for c in spec.topology_spread_constraints if c.when_unsatisfiable == strength]
    every_key = tuple(sorted({constraint.topology_key for constraint in constraints}))

    def spread(constraint: TopologySpreadConstraint) -> Spread:
        scope = SpreadScope(
            every_key,
            tuple(filters) if constraint.node_affinity_policy == "Honor" else (),
            spec.tolerations if constraint.node_taints_policy == "Honor" else None,
        )
        labels = _label_term(constraint.label_selector, meta.labels, constraint.match_label_keys)
        query = DomainCountQuery(constraint.topology_key, (PodSelector(labels, (meta.namespace,)),), scope)
        return Spread(query, constraint.max_skew, constraint.min_domains)

    return tuple(map(spread, constraints))


def pod_requests(spec: PodSpec, status: PodStatus | None = None) -> Resources:
    """The pod's requests, with one of the node's pod slots. A template gets the defaults that its pods would get."""
    status = status or PodStatus()
    granted = {s.name: s for s in (*status.container_statuses, *status.init_container_statuses)}
    resize = status.condition("PodResizePending")
    resize_refused = resize is not None and resize.reason == "Infeasible"

    def requests_of(container: Container) -> Resources:
        wanted = parse_resources(container.resources.limits | container.resources.requests)
        return held_by(wanted, granted.get(container.name))

    def held_by(wanted: Resources, state: ContainerStatus | PodStatus | None) -> Resources:
        if state is None or state.resources is None:
            return wanted
        # During a resize the pod holds the larger of its old and new sizes.
        held = {} if resize_refused else wanted
        raise_resources(held, parse_resources(state.resources.requests))
        raise_resources(held, parse_resources(state.allocated_resources or {}))
        return held

    total = _peak(spec, requests_of)
    if spec.resources:
        wanted = parse_resources(spec.resources.requests)
        held = held_by(dict(wanted), status) if wanted else {}
        pod_level = {name: amount for name, amount in held.items() if name.startswith(_POD_LEVEL)}
        total = parse_resources(spec.resources.limits) | total | wanted | pod_level
    add_resources(total, parse_resources(spec.overhead or {}))
    return {name: amount for name, amount in total.items() if amount > 0} | {PODS: 1}


def pod_limits(spec: PodSpec) -> Resources:
    total = _peak(spec, lambda container: parse_resources(container.resources.limits))
    if spec.resources:
        total |= parse_resources(spec.resources.limits)
    add_resources(total, {name: n for name, n in parse_resources(spec.overhead or {}).items() if name in total})
    return total


def is_sidecar(init_container: Container) -> bool:
    return init_container.restart_policy == "Always"


def _peak(spec: PodSpec, size_of: Callable[[Container], Resources]) -> Resources:
    """The most that the containers need at any one time: each init container runs beside the sidecars before it."""
    running: Resources = {}
    peak: Resources = {}
    for container in spec.init_containers:
        moment = running if is_sidecar(container) else dict(running)
        add_resources(moment, size_of(container))
        raise_resources(peak, moment)
    for container in spec.containers:
        add_resources(running, size_of(container))
    raise_resources(peak, running)
    return peak
