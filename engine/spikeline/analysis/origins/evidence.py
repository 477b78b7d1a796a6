"""One change in one service, and how surprising it is.

Spans, logs and metrics are all scored on one scale: a z-score, less what the number of comparisons would give by
chance, through a heavy-tailed distribution. So a change of 1,000 standard deviations in one noisy metric does not
outweigh clear changes of several kinds.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from spikeline.analysis.metrics import Series
from spikeline.analysis.parameters import OriginParameters

Kind = Literal["errors", "behaviour", "silence", "latency", "network", "resource", "traffic"]
"""`behaviour` is a step or message that vanished from, or appeared in, a service's part of a trace."""
EventType = Literal["span", "log", "metric"]


class Figure(NamedTuple):
    """A measure of some of a service's events, which backs a claim."""

    service: str
    type: EventType
    measure: str
    where: Mapping[str, str] = {}
    series: Series | None = None


@dataclass(frozen=True)
class Evidence:
    service: str
    kind: Kind
    surprise: float
    """In nats: about minus the log of the chance that a healthy service would show it."""
    claim: str
    """It holds no numbers, since it may rest on a sample."""
    figure: Figure
    excess: float = 0
    """How much was added, in `unit`. It decides whether a callee's change is large enough to explain a caller's."""
    unit: str = ""
    trace_ids: Sequence[str] = ()


class Share(NamedTuple):
    """How many of `total` had some property. For a rate, `total` is a time."""

    number: float
    total: float

    @property
    def rate(self) -> float:
        return self.number / self.total if self.total else 0

    @property
    def rest(self) -> "Share":
        return Share(self.total - self.number, self.total)


class Durations(NamedTuple):
    number: int = 0
    mean_ms: float = 0
    log_mean: float = 0
    log_variance: float = 0

    @staticmethod
    def sql(milliseconds: str, negligible_ms: str) -> str:
        """The aggregates for the four fields."""
        log = f"ln({milliseconds} + {negligible_ms})"
        return f"count({milliseconds}), avg({milliseconds}), avg({log}), var_pop({log})"

    @classmethod
    def pooled(cls, parts: Sequence["Durations"]) -> "Durations":
        if not (count := sum(part.number for part in parts)):
            return cls()
        log_mean = sum(part.log_mean * part.number for part in parts) / count
        squares = sum((part.log_variance + (part.log_mean - log_mean) ** 2) * part.number for part in parts)
        return cls(
            count, sum(part.mean_ms * part.number for part in parts) / count, log_mean, squares / count
        )


def surprise(z_squared: float, comparisons: int, parameters: OriginParameters) -> float:
    """The best of n comparisons reaches a squared z-score of about 2 ln n by chance."""
    degrees = parameters.tail_degrees
    beyond_chance = max(z_squared - 2 * math.log(max(comparisons, 1)), 0)
    return (degrees + 1) / 2 * math.log1p(beyond_chance / degrees)


def z_squared(log_ratio: float, sampling_variance: float, parameters: OriginParameters) -> float:
    """Drift keeps a trivial change from looking certain just because there are many events."""
    return log_ratio**2 / (sampling_variance + parameters.drift**2)


def slowdown_z_squared(before: Durations, during: Durations, parameters: OriginParameters) -> float:
    if not before.number or not during.number or during.log_mean <= before.log_mean:
        return 0
    # A few durations may agree by chance, so one made-up duration that is a factor of e away joins them.
    variance = (before.log_variance * before.number + 1) / (before.number + 1)
    sampling_variance = variance * (1 / before.number + 1 / during.number)
    return z_squared(during.log_mean - before.log_mean, sampling_variance, parameters)


def share_z_squared(before: Share, during: Share, parameters: OriginParameters) -> float:
    """A binomial likelihood ratio test, with drift."""
    if not before.total or not during.total:
        return 0
    log_odds_ratio = _log_ratio(before, during) - _log_ratio(before.rest, during.rest)
    return _with_drift(_binomial_deviance(before, during), log_odds_ratio, parameters)


def mix_z_squared(before: Share, during: Share, parameters: OriginParameters) -> float:
    """Likewise, for a share that the mix of requests also moves. It is judged on the arcsine scale, not by a factor."""
    if not before.total or not during.total:
        return 0
    angles = [math.asin(math.sqrt(share.rate)) for share in (before, during)]
    return _with_drift(_binomial_deviance(before, during), angles[1] - angles[0], parameters)


def rate_z_squared(before: Share, during: Share, parameters: OriginParameters) -> float:
    """A Poisson likelihood ratio test, with drift."""
    if not before.total or not during.total:
        return 0
    return _with_drift(_poisson_deviance(before, during), _log_ratio(before, during), parameters)


def _binomial_deviance(before: Share, during: Share) -> float:
    return _poisson_deviance(before, during) + _poisson_deviance(before.rest, during.rest)


def _poisson_deviance(*shares: Share) -> float:
    pooled = sum(share.number for share in shares) / sum(share.total for share in shares)
    return 2 * sum(share.number * math.log(share.rate / pooled) for share in shares if share.number > 0)


def _log_ratio(before: Share, during: Share) -> float:
    """One made-up event, divided between the periods, keeps it finite."""
    prior = 1 / (before.total + during.total)
    return math.log((during.rate + prior) / (before.rate + prior))


def _with_drift(deviance: float, log_ratio: float, parameters: OriginParameters) -> float:
    return z_squared(log_ratio, log_ratio**2 / deviance, parameters) if deviance > 0 else 0
