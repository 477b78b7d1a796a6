"""Ranks services by how much of all the evidence each would explain if the incident began there.

A fault explains its own service's evidence, and the slowness and errors of the services that call it, directly or not.
So where `gateway -> checkout -> inventory` are all slow, inventory explains three changes and checkout only two. A
callee explains a caller only as far as it shows the same kind of trouble, and enough of it.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from spikeline.analysis.origins.evidence import Evidence, Kind
from spikeline.analysis.origins.spans import Calls
from spikeline.analysis.parameters import OriginParameters

_CAN_CAUSE: dict[Kind, tuple[Kind, ...]] = {
    "errors": ("errors", "behaviour"),
    "behaviour": ("errors", "behaviour"),
    "silence": ("errors", "behaviour", "latency"),
    "latency": ("latency", "errors"),
    "network": ("network", "latency", "errors"),
}
"""For each kind of trouble in a callee, what its callers may show because of it."""


@dataclass(frozen=True)
class RankedService:
    service: str
    score: float
    evidence: list[Evidence]
    """Its own: the most surprising of each kind, strongest first."""
    path: list[str]
    """From it to the furthest caller that is in trouble too."""


def rank(
    evidence: Iterable[Evidence], calls: Calls, suffering: set[str], parameters: OriginParameters
) -> list[RankedService]:
    """`suffering` names services that may be victims though they have no evidence of their own."""
    found: dict[str, list[Evidence]] = defaultdict(list)
    for piece in sorted(evidence, key=lambda piece: (-piece.surprise, piece.service, piece.claim)):
        found[piece.service].append(piece)
    found = {service: pieces for service, pieces in found.items() if pieces[0].surprise > 0}
    best = {service: {piece.kind: piece for piece in reversed(pieces)} for service, pieces in found.items()}
    callers: dict[str, list[str]] = defaultdict(list)
    for caller, callee in sorted(calls):
        callers[callee].append(caller)
    paths = {service: _paths_to_callers(service, callers) for service in found}

    victims: dict[str, dict[str, float]] = {service: defaultdict(float) for service in found}
    passed_on: dict[tuple[str, Kind], float] = defaultdict(float)
    for service, pieces in found.items():
        # Of two services that call each other, neither explains the other.
        for caller in (each for each in paths[service] if each in found and service not in paths[each]):
            for kind, symptom in best[caller].items():
                explained = _explained(symptom, pieces, parameters)
                victims[service][caller] += explained
                passed_on[caller, kind] = max(passed_on[caller, kind], explained)

    suspects = []
    for service, own in best.items():
        total = sum(weight(piece, parameters) for piece in own.values())
        unexplained = total - sum(passed_on[service, kind] for kind in own)
        credit = max(victims[service].values(), default=0) * unexplained / total
        reached = [
            path
            for caller, path in paths[service].items()
            if caller in suffering or victims[service].get(caller, 0) >= parameters.notable
        ]
        strongest_first = sorted(own.values(), key=lambda piece: -piece.surprise)
        longest = max(reached, key=len, default=[])
        suspects.append(RankedService(service, unexplained + credit, strongest_first, longest))
    return sorted(suspects, key=lambda suspect: (-suspect.score, suspect.service))


def weight(piece: Evidence, parameters: OriginParameters) -> float:
    """The log Bayes factor of "this may be real". Unlike a surprise, it adds up to little over many kinds of noise."""
    chance = math.exp(-parameters.prior_cost)
    return math.log1p(chance * math.expm1(piece.surprise))


def is_notable(piece: Evidence, parameters: OriginParameters) -> bool:
    return weight(piece, parameters) >= parameters.notable


def _explained(symptom: Evidence, causes: list[Evidence], parameters: OriginParameters) -> float:
    """How much of a caller's weight the callee's evidence accounts for."""
    able = [cause for cause in causes if symptom.kind in _CAN_CAUSE.get(cause.kind, ())]
    if not able:
        return 0
    share = 1.0
    if symptom.unit and symptom.excess > 0 and (sizes := [c.excess for c in able if c.unit == symptom.unit]):
        share = min(1, max(*sizes, 0) * parameters.fan_out / symptom.excess)
    return share * min(weight(symptom, parameters), parameters.victim_ratio * weight(able[0], parameters))


def _paths_to_callers(service: str, callers: dict[str, list[str]]) -> dict[str, list[str]]:
    paths, queue = {service: [service]}, [service]
    for callee in queue:
        for caller in callers.get(callee, ()):
            if caller not in paths:
                paths[caller] = [*paths[callee], caller]
                queue.append(caller)
    del paths[service]
    return paths
