"""Every number that decides what an investigation finds. Limits on work and on a reply's size are elsewhere."""

from dataclasses import dataclass
from datetime import timedelta


@dataclass(frozen=True)
class CauseParameters:
    """For the search for segments."""

    over_quartile: float = 1.25
    """A baseline bucket is left out when its error rate is clearly over this multiple of the lower quartile's..."""
    over_lowest: float = 1.5
    """...or over this multiple of the lowest rate."""
    raised: float = 1 / 3
    """A bucket of the spike is left out when it has less than this share of the average excess."""
    nearly_all: float = 0.95
    """The share at which a value is said to always fail, or to hold all the errors."""
    list_price: float = 0.2
    """The share of the best likelihood that a list of values must add, for each label in its segments.

    With enough data it is always significant to list a segment's parts and leave out the mildest.
    """
    stands_out: float = 0.3
    """The share of the excess that a cause must hold, beyond the rise that it has in common with the rest."""
    rate_spread: float = 8
    """How many times more often one part may usually fail than another, where no traffic is logged to show it."""
    further_share: float = 0.06
    """The share of the excess that a second cause must hold..."""
    joining_share: float = 0.125
    """...and, for each of its labels, the share that makes it a part of the first."""
    further_lift: float = 3
    """How many times its usual errors a second cause must have."""


@dataclass(frozen=True)
class OriginParameters:
    """For the search for the service where an incident began."""

    tail_degrees: float = 4
    """Degrees of freedom of the Student's t that turns a z-score into a surprise. Telemetry has heavy tails."""
    drift: float = 0.15
    """How much a healthy rate or duration differs between two periods, as a log ratio."""
    negligible_time: float = 0.05
    """The share of a usual request's duration below which a span's own time does not matter."""
    negligible_level: float = 0.05
    """The share of a metric's usual level below which its values count as alike."""
    negligible_failures: float = 0.005
    """The same for a metric that is a share of failures."""
    peer_weight: float = 10
    """How many points of its own history count as much as a metric's history in the other services."""
    side_effect_weight: float = 0.3
    """The weight of changes that other services' faults also bring about, such as more or less traffic."""
    symptom_weight: float = 0.7
    """The weight of metrics of slowness and errors where no calls are known, since a callee may be their cause."""
    fan_out: float = 3
    """A callee explains a caller's excess that is up to this many times its own, as retries and loops multiply it."""
    prior_cost: float = 3
    """Minus the log of the chance that a given service shows a given kind of trouble."""
    victim_ratio: float = 3
    """A callee explains up to this many times its own evidence, so that noise explains no real trouble."""
    notable: float = 1
    """The evidence, in nats, below which a change is taken for noise and is not shown."""
    victim_slowdown: float = 1.5
    victim_failures: float = 2
    """A service is on the path of victims if an operation takes this many times as long, or fails so much more."""
    clear_lead: float = 3
    """One service failed clearly before another if so many failures of each would have been expected in between."""
    common_message_share: float = 0.1
    """A service's failures began with the first of its errors that have this share of the commonest one's count."""
    strong: float = 6
    """The evidence, in nats, below which an origin is called weak."""
    margin: float = 2
    """The lead over the next service, in nats, below which an origin is called weak too."""


@dataclass(frozen=True)
class Parameters:
    causes: CauseParameters = CauseParameters()
    origins: OriginParameters = OriginParameters()

    # Detection
    evidence: float = 6.0
    """The log likelihood ratio that an anomaly needs, on top of the log of the number of places tested."""
    drift: float = 0.08
    """How far a healthy level drifts, as a standard deviation of its log. So a slight change is never a spike."""
    traffic_drift: float = 0.15
    """The same for counts per minute, which also follow demand."""
    prior_swing: float = 0.15
    """The standard deviation from bucket to bucket that is assumed until a series has shown its own."""
    prior_buckets: int = 4
    """How many buckets of history that assumption is worth."""
    count_freedom: int = 8
    gauge_freedom: int = 2
    """Degrees of freedom granted to an estimate of lasting swings. A gauge, unlike a rate, may wander off for good."""
    metric_tests_power: float = 1.6
    """Many metrics count as this power of their number, since some of them swing further than any model expects."""
    walk_step: float = 0.04
    """The most that a healthy gauge wanders in a bucket, as a standard deviation of its log."""
    least_step: float = 0.01
    """The least that it is taken to wander, however smooth it is."""
    idle_level: float = 0.1
    """The share of a gauge's usual size below which its readings count as alike."""
    gauge_off_share: float = 2 / 3
    """The share of a window's buckets in which a gauge must be off its baseline."""
    partial_evidence: float = 0.5
    """The share of the needed evidence that a first look at a series must show, and an anomaly within the range."""
    min_excess: int = 6
    """An anomaly in a count is at least this many events."""
    min_buckets: int = 3
    """How long a change in traffic or in a metric must last, and the shortest baseline."""
    min_gauge_baseline: int = 8
    enough_baseline: int = 20
    """With fewer buckets than this before a window, those after it are used too."""
    calm_buckets: int = 5
    """This many buckets at the usual level separate two incidents."""
    edge_evidence: float = 3.5
    """The log likelihood ratio with which the bucket on either side of an anomaly joins it."""
    ramp_evidence: float = 3.0
    """The log likelihood ratio that a gradual onset needs over a sudden one."""

    # Signals
    errors_only_share: float = 0.9
    """A source or service with this share of errors and warnings is taken to log no successes."""
    first_errors_span: timedelta = timedelta(minutes=25)
    """Such a source's very first errors are a spike if they span no more than this. Otherwise they are its norm."""
    part_lift: float = 3.0
    """How many times the odds of an error must grow within one label's value, or those of a slow event.

    A gauge that grows this many times is no longer taken to wander.
    """
    slow_factors: tuple[float, ...] = (2, 5, 15)
    """An event is slow if it takes one of these times as long as usual. Each is tested."""
    usual_quantile: float = 0.25
    """Among an operation's buckets, the one whose typical duration counts as usual."""
    traffic_lift: float = 2.0
    """Traffic must grow or shrink by this factor. A gauge has left its range once it is this far past it."""
    silent_share: float = 0.05
    """A service with no more than this share of its traffic is silent."""
    ingest_lag: timedelta = timedelta(minutes=5)
    """A source that has sent nothing for less than this may only be late."""
    retry_burst: range = range(4, 21)
    """So many failures of one entity within half a minute count as one..."""
    min_bursts: int = 3
    """...unless this many entities have them at once..."""
    max_bursts: int = 5
    """...or the rise is larger than this many of the largest."""
    retry_span: timedelta = timedelta(seconds=30)
    retry_share: float = 0.5
    """How long such a burst may last, and the share of a rise that bursts must explain."""
    mix_share: float = 0.6
    """A rise is dismissed if more traffic from a part that always fails more explains this share of it."""
    steady_rate_lift: float = 2.0
    symptom_rate: float = 0.5
    """That part's own rate must have grown by less than the first, and usually be below the second."""
    steady_traffic_lift: float = 1.3
    plain_excess: int = 5_000
    """A steep rise of this many errors, in traffic that grew by less than that factor, is not searched by segment."""
    missed_share: float = 0.5
    """What one part lost or gained must show in the others to this share, or it has only moved."""
    min_events_for_loss: int = 300
    min_dip: float = 0.03
    """A source is searched for a lost segment only if it has that many events, and they dip by this share."""
    min_turns: int = 8
    odd_turns: float = 0.1
    """A source reports at a fixed interval if that many of its pauses are alike, but for this share at either end."""
    min_pile: int = 12
    """How many rows a state must gain."""
    final_state_ratio: float = 2
    """A state is final if this many times as many rows enter it as leave it."""
    rare_state_share: float = 0.1
    """A final state that usually takes less than this share of the rows is judged by its share."""
    recent_days: tuple[int, ...] = (1, 2, 3)
    habit_evidence: float = 3.0
    """The days that may show a daily habit, and the log likelihood ratio that a rise on one of them needs."""
    daily_slack: float = 1.5
    """A rise is a daily habit unless it is this many times that of earlier days."""

    # Triggers
    min_events_for_a_share: int = 100
    unknown_error_share: float = 0.05
    """A new group's errors are compared with this share, where fewer earlier events than that show the usual one."""

    # Incidents
    history_buckets: int = 120
    """How many are read before the range."""
    baseline_buckets: int = 60
    """How many an incident's events are compared with, unless it is longer than that."""
    ongoing_weight: float = 2.0
    """An incident that goes on comes before one that is over and has up to this many times the evidence."""
    priority_weight: float = 0.7
    """What is left of the evidence with each step down the order of signals."""
    lead_share: float = 0.2
    """An earlier signal in that order leads an incident if it has this share of the strongest one's evidence."""
    onset_evidence_share: float = 0.3
    """A service or source with this share of the lead's evidence may move the onset earlier..."""
    spread_buckets: int = 10
    """...by up to this many buckets. What began before that is another incident."""
    stated_lift: float = 1.3
    """A figure bears out a rise if it is this many times its usual value. Otherwise a narrower one is stated."""

    # Segments
    alias_overlap: float = 0.5
    """Two sources' fields are one dimension if this share of either's events hold values that both have."""
    own_part_share: float = 0.8
    """A segment with this share of the change is taken to hold all of it."""
    own_source_share: float = 0.1
    """A source with this share of the change is also searched alone."""
    weak_strength: float = 3.0
    """A cause with less strength is called weak."""
    told_strength: float = 1.0
    """With no cause, a candidate with this strength is named in the summary."""
    errors_to_compare: int = 30
    """Where only errors are logged, it takes this many in the baseline to say that a rise is everywhere."""

    # Entities
    spared_shape: float = 10
    hit_shape: float = 15
    """The shapes of the two groups' negative binomials. The smaller, the more their members differ."""
    own_message_share: float = 0.8
    """New messages that make up this share of the excess tell the entities that were hit from the others."""
    vouching_share: float = 0.6
    """A row change vouches for the entities that had it, if they hold this share of the excess, and as many fail..."""
    member_lift: float = 2.0
    """...this many times more than usual."""
    common_share: float = 0.8
    """The share of affected entities that must have a value for it to be in common."""
    trait_evidence: float = 2.5
    """The log odds against chance that such a value needs, on top of the log of the number of fields."""

    # Messages and changes
    message_surge: float = 3.0
    """How many times more frequent a known message must become to be listed."""
    common_message_share: float = 0.1
    """New errors with this share of the commonest one's count are listed by their first time."""
    message_lead: timedelta = timedelta(minutes=10)
    """How long before the onset a message may have led to it."""
    change_lookback: timedelta = timedelta(hours=1)
    alert_delay: timedelta = timedelta(minutes=10)
    """How long before the onset changes are sought, and how long after it alerts, which wait before they fire."""
    feed_events: int = 200
    feed_errors: int = 5
    """A source with more events or errors than this near the onset is a log, and no feed of changes."""
    routine_repeats: int = 20
    """A line that such a feed has more often than this is its routine, and no change."""
    unrelated_worth: float = 0.25
    """What a change is worth when nothing ties it to the failure but its time. One to just the hit entities adds 1."""
    doubtful_worth: float = 0.4
    """What is left of the worth of an event that may be no change at all."""
    min_worth: float = 0.06
    change_half_life: timedelta = timedelta(minutes=15)
    """How quickly a change loses worth with its distance from the onset..."""
    distant_worth: float = 0.3
    """...and the share that it never loses."""


PARAMETERS = Parameters()
