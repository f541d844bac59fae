"""Predicts a model's time under any set of replacements, from the profile of its plain engine.

    time = what is left of each plain kernel + the cost of each replacement

A cost starts as an estimate from the replacement's bytes, and a profile of an engine that has the
replacement puts a measurement in its place. Nothing here touches a GPU.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import chain

from trt_fancy.conversion.attribution import Kernel
from trt_fancy.rewriting.policy import tuned_name
from trt_fancy.rewriting.report import SiteReport
from trt_fancy.timing.traffic import CopySpeed, Traffic

_PLUGIN_OVER_COPY = 1.03
_FUSED_OVER_COPY = 2.5
"""A product's kernel takes this many times a copy's time for the bytes that fused nodes add."""
_CACHED_BYTES = 24 << 20
"""Inputs below this are mostly still in the L2 cache for a second pass."""
_NATIVE_HOPE = 0.5
"""The share of a site's time above copy speed that its first native form is expected to save."""
_LEAST_GAIN_US = 0.5
_MAX_SWEEPS = 6


@dataclass(frozen=True)
class Offer:
    """One replacement of one site. `form` is None for its plugin, and `rank` is a native form's
    place among the site's."""

    key: str
    form: str | None
    nodes: frozenset[str]
    reads: int = 1
    rank: int = 0
    is_region: bool = False

    @property
    def name(self) -> str:
        return tuned_name(self.key, self.form)

    @property
    def is_plugin(self) -> bool:
        return self.form is None


Plan = frozenset[Offer]
"""Offers that share no node."""
_Owners = Mapping[str, Offer]


def offers_of(sites: Iterable[SiteReport], traffic: Traffic) -> Iterator[Offer]:
    """The replacements of the main graph's sites that are open to choice."""
    for site in (site for site in sites if site.optional and not site.scope):
        if nodes := frozenset(name for name in site.nodes if name in traffic):
            if site.plugin:
                yield Offer(site.key, None, nodes, site.reads, is_region=site.is_region)
            for rank, form in enumerate(site.forms):
                yield Offer(site.key, form, nodes, rank=rank)


def _owners(plan: Iterable[Offer]) -> dict[str, Offer]:
    return {node: offer for offer in plan for node in offer.nodes}


def _by_node(kernels: Iterable[Kernel]) -> defaultdict[str, list[Kernel]]:
    found = defaultdict[str, list[Kernel]](list)
    for kernel in kernels:
        for node in kernel.nodes:
            found[node].append(kernel)
    return found


def _clusters(*kinds: Iterable[Kernel | Offer]) -> dict[str, str]:
    """Joins the kernels and offers that share a node, and names each node's cluster."""
    parents: dict[str, str] = {}

    def root(node: str) -> str:
        while (parent := parents.setdefault(node, node)) != node:
            parents[node] = parents[parent]
            node = parent
        return node

    for group in chain(*kinds):
        roots = [root(node) for node in group.nodes]
        parents |= dict.fromkeys(roots, min(roots, default=""))
    return {node: root(node) for node in list(parents)}


class Forecast:
    """`trusted` names the replacements that are known to gain. They count as gaining until they
    have been measured, whatever their bytes say."""

    def __init__(
        self,
        traffic: Traffic,
        speed: CopySpeed,
        plain: Sequence[Kernel],
        offers: Iterable[Offer],
        trusted: Set[str] = frozenset(),
    ) -> None:
        self._traffic, self._speed, self._plain = traffic, speed, plain
        self._products = frozenset(traffic.products)
        self._kernels = _by_node(plain)
        self.costs = {offer: self._first_cost(offer, offer.name in trusted) for offer in offers}
        self.measured: set[Offer] = set()

    def _touched(self, offers: Iterable[Offer]) -> set[Kernel]:
        return {k for offer in offers for node in offer.nodes for k in self._kernels[node]}

    def _left_of(self, kernel: Kernel, owners: _Owners) -> float:
        """The time of the part of a plain kernel that no replacement takes over."""
        whole, covered = kernel.microseconds, {node for node in kernel.nodes if node in owners}
        if not covered or not kernel.products <= covered:
            return whole
        own = kernel.nodes - self._products
        rest = own - covered
        if not rest or (kernel.products and not any(owners[n].is_plugin for n in kernel.products)):
            return 0  # TensorRT fuses the rest into the respelled product, as it did before
        least, most = (self._speed.microseconds(self._traffic.moved(n)) for n in (rest, own))
        excess = 0 if kernel.products else max(whole - most, 0) * len(rest) / len(own)
        return min(whole, least + excess)

    def freed(self, offer: Offer) -> float:
        """The time of the plain engine that goes away if only this replacement is made."""
        owners = _owners([offer])
        return sum(k.microseconds - self._left_of(k, owners) for k in self._touched([offer]))

    def is_fused(self, offer: Offer) -> bool:
        """Whether TensorRT runs its nodes only inside convolutions and matrix products."""
        kernels = self._touched([offer])
        return bool(kernels) and all(kernel.products - offer.nodes for kernel in kernels)

    def _plugin_cost(self, offer: Offer) -> float:
        largest = max(self._traffic.reads(offer.nodes), default=0)
        again = (offer.reads - 1) * (largest if largest > _CACHED_BYTES else largest / 2)
        nbytes = self._traffic.moved(offer.nodes) + again
        return self._speed.microseconds(_PLUGIN_OVER_COPY * nbytes, offer.reads)

    def _first_cost(self, offer: Offer, is_trusted: bool) -> float:
        freed, moved = self.freed(offer), self._traffic.moved(offer.nodes)
        if offer.is_plugin:
            cost = self._plugin_cost(offer)
        else:
            room = max(freed - self._speed.microseconds(moved), 0)
            cost = freed - room * _NATIVE_HOPE / (1 + offer.rank / 4)
        return min(cost, freed - 2 * _LEAST_GAIN_US) if is_trusted else cost

    def microseconds(self, plan: Plan) -> float:
        owners = _owners(plan)
        left = sum(self._left_of(kernel, owners) for kernel in self._plain)
        return left + sum(self.costs[offer] for offer in plan)

    def learn(self, plan: Plan, ours: Sequence[Kernel]) -> None:
        """Sets the costs of `plan` from the profile of its engine.

        Each offer gets the time of its own kernels. Then both profiles are cut into the smallest
        clusters of nodes that no kernel crosses, and the offers of a cluster share whatever else
        changed there, such as a new copy or a convolution that became slower.
        """
        owners, own = _owners(plan), dict.fromkeys(plan, 0.0)
        cluster = _clusters(self._plain, ours, plan)
        unexplained, members = defaultdict[str, float](float), defaultdict[str, list[Offer]](list)
        for kernel in (kernel for kernel in self._plain if kernel.nodes):
            unexplained[cluster[min(kernel.nodes)]] -= self._left_of(kernel, owners)
        for kernel in (kernel for kernel in ours if kernel.nodes):
            sharers = {owners[node] for node in kernel.nodes if node in owners}
            if sharers and kernel.products <= owners.keys():
                for offer in sharers:
                    own[offer] += kernel.microseconds / len(sharers)
            else:
                unexplained[cluster[min(kernel.nodes)]] += kernel.microseconds
        for offer in plan:
            members[cluster[min(offer.nodes)]].append(offer)
        for name, offers in members.items():
            total = sum(own[offer] + 1 for offer in offers)
            for offer in offers:
                self.costs[offer] = own[offer] + unexplained[name] * (own[offer] + 1) / total
        self.measured |= plan
        if any(offer.is_plugin for offer in plan):
            self._credit_others(
                [kernel for kernel in ours if owners.keys().isdisjoint(kernel.nodes)]
            )

    def _credit_others(self, ours: Sequence[Kernel]) -> None:
        """Between plugins, TensorRT may run a site that was left more slowly than it did in the
        plain engine. Its plugin would free that time too."""
        kernels = _by_node(ours)
        for offer in (one for one in self.costs.keys() - self.measured if one.is_plugin):
            now, before = (self._spent(offer, side) for side in (kernels, self._kernels))
            self.costs[offer] = min(self.costs[offer], self._plugin_cost(offer) - (now - before))

    def _spent(self, offer: Offer, kernels: Mapping[str, list[Kernel]]) -> float:
        """The time of the offer's nodes. In a product's kernel, that is for the bytes that they
        add, which is too rough to choose by, but shows when they have moved into one."""
        total, owners = 0.0, _owners([offer])
        for kernel in {kernel for node in offer.nodes for kernel in kernels[node]}:
            total += kernel.microseconds - self._left_of(kernel, owners)
            if kernel.products - offer.nodes:
                moved = self._traffic.moved(kernel.nodes)
                added = max(moved - self._traffic.moved(kernel.nodes - offer.nodes), 0)
                at_most = _FUSED_OVER_COPY * added / self._speed.bytes_per_us
                total += min(kernel.microseconds * added / (moved or 1), at_most)
        return total

    def _exchange(
        self, owners: dict[str, Offer], leaving: Set[Offer], coming: Set[Offer] = frozenset()
    ) -> bool:
        """Makes the exchange in `owners` if it gains. An offer must earn its place by a margin."""
        kernels = self._touched(leaving | coming)

        def time(offers: Set[Offer]) -> float:
            left = sum(self._left_of(kernel, owners) for kernel in kernels)
            return left + sum(self.costs[offer] + _LEAST_GAIN_US for offer in offers)

        def swap(old: Set[Offer], new: Set[Offer]) -> None:
            for node in _owners(old):
                del owners[node]
            owners.update(_owners(new))

        before = time(leaving)
        swap(leaving, coming)
        if not (gains := time(coming) < before - 1e-6):
            swap(coming, leaving)
        return gains

    def best(self, allowed: Iterable[Offer]) -> Plan:
        """The fastest plan that a local search finds among the `allowed` offers.

        It starts from as many as fit, because sites that share a kernel may only gain together.
        """
        gains = {offer: self.freed(offer) - self.costs[offer] for offer in allowed}
        ranked = sorted(gains, key=lambda offer: (-gains[offer], offer.name))
        holders, owners = defaultdict[str, list[Offer]](list), dict[str, Offer]()
        for offer in ranked:
            for node in offer.nodes:
                holders[node].append(offer)
            if owners.keys().isdisjoint(offer.nodes):
                owners |= _owners([offer])

        def in_place_of(offer: Offer) -> set[Offer]:
            rivals = {rival for node in offer.nodes for rival in holders[node]} - {offer}
            fitting: dict[str, Offer] = {}
            for rival in sorted(rivals, key=lambda rival: (-gains[rival], rival.name)):
                is_free = all(
                    owners.get(n, offer) == offer and n not in fitting for n in rival.nodes
                )
                fitting |= _owners([rival] if is_free and gains[rival] > 0 else [])
            return set(fitting.values())

        def improve(offer: Offer) -> bool:
            in_the_way = {owners[node] for node in offer.nodes if node in owners}
            if offer not in in_the_way:
                return self._exchange(owners, in_the_way, {offer})
            return self._exchange(owners, {offer}, in_place_of(offer))

        for _ in range(_MAX_SWEEPS):
            changes = sum(map(improve, ranked))
            taken, together = set(owners.values()), defaultdict[str, set[Offer]](set)
            cluster = _clusters(self._touched(taken), taken)
            for offer in taken:
                together[cluster[min(offer.nodes)]].add(offer)
            if not changes + sum(self._exchange(owners, group) for group in together.values()):
                break
        return frozenset(owners.values())
