"""Seeded, generated incidents of a shop with many tenants, each with the segments that were planted."""

import numpy as np

from spikeline.analysis.causes import Column, Cube

KINDS = ["small tenant", "version in region", "three labels", "new version", "dozen tenants", "two causes"]
KINDS += ["everywhere", "slow ramp"]
SHAPE = {"region": 4, "version": 3, "endpoint": 6}


def generate(kind, seed, *, errors_only=False, sampled=False, payload=False):
    """A cube and its true segments. Traffic is skewed and bursty, and tenants differ in their usual rate."""
    rng = np.random.default_rng([seed, KINDS.index(kind)])
    tenants, before, during = rng.integers(100, 400), rng.integers(4, 31), rng.integers(2, 9)
    shape = {"tenant": tenants, **SHAPE}
    shares = {name: rng.dirichlet(np.full(size, 8.0)) for name, size in SHAPE.items()}
    shares["tenant"] = (zipf := np.arange(1, tenants + 1) ** -rng.uniform(0.8, 1.2)) / zipf.sum()

    buckets = before + during
    bursts = rng.gamma(10, 0.1, (buckets, tenants)) * rng.gamma(30, 1 / 30, (buckets, 1))
    traffic = rng.poisson(rng.uniform(3000, 12000) * shares["tenant"] * bursts)
    bucket, tenant = np.divmod(np.repeat(np.arange(traffic.size), traffic.ravel()), tenants)
    events = {"tenant": tenant} | {n: rng.choice(size, len(bucket), p=shares[n]) for n, size in SHAPE.items()}
    now = bucket >= before
    if kind == "new version":
        events["version"][now & (rng.random(len(now)) < rng.uniform(0.05, 0.4))] = SHAPE["version"]
        shape["version"] += 1

    usual = rng.uniform(0.002, 0.02)
    habit = rng.lognormal(0, 0.4, tenants)
    habit[rng.integers(10)] *= 6  # One large tenant is always unhealthy, and is not to blame.
    rate = usual * habit[tenant] * rng.lognormal(0, 0.3, SHAPE["endpoint"])[events["endpoint"]]
    rate *= rng.gamma(10, 0.1, (buckets, tenants))[bucket, tenant]

    groups = _plant(kind, rng)
    ramp = np.clip((bucket - before + 4) / (during + 3), 0, 1) if kind == "slow ramp" else now
    excess = rate[now].sum() * rng.uniform(1, 5)
    for group in groups:
        hit = np.any([np.all([events[n] == value for n, value in s.items()], axis=0) for s in group], axis=0)
        rate += (
            hit * ramp * np.clip(rng.uniform(0.5, 1) * excess / max((hit & now).sum(), 1), 12 * usual, 0.9)
        )
    if kind == "everywhere":
        rate = np.where(now, rate * rng.uniform(2, 8) if seed % 2 else rate + excess / now.sum(), rate)
    failed = rng.random(len(rate)) < rate

    weight = 10 if sampled else 1
    kept = failed | (not errors_only and rng.random(len(rate)) < 1 / weight)
    sizes = [*shape.values(), buckets, 2]
    cells = np.ravel_multi_index([*events.values(), bucket, failed], sizes)
    cells, count = np.unique(cells[kept], return_counts=True)
    *codes, bucket, failed = np.unravel_index(cells, sizes)
    columns = {name: _column(name, cells) for name, cells in zip(shape, codes, strict=True)}
    cube = Cube(
        columns | (_payload(rng, codes[0], failed) if payload else {}),
        bucket=bucket,
        total=count * np.where(failed, 1, weight),
        errors=count * failed,
        spike=range(before, buckets),
        baseline=range(before),
        other_weight=weight,
        declared=len(columns),
    )
    return cube, [{name: f"{name}-{value}" for name, value in s.items()} for group in groups for s in group]


def _plant(kind, rng):
    """Groups of segments. Those in one group fail at one rate."""
    place = {name: rng.integers(size) for name, size in SHAPE.items()}
    release = {"region": place["region"], "version": place["version"]}
    return {
        "small tenant": [[{"tenant": rng.integers(20, 80)}]],
        "version in region": [[release]],
        "three labels": [[place]],
        "new version": [[{"version": SHAPE["version"]}]],
        "dozen tenants": [[{"tenant": tenant} for tenant in rng.choice(60, 12, replace=False)]],
        "two causes": [[{"tenant": rng.integers(2, 15)}], [release]],
        "everywhere": [],
        "slow ramp": [[{"endpoint": place["endpoint"]}]],
    }[kind]


def _payload(rng, tenant, failed):
    """Undeclared fields: an alias, a coarser copy, symptoms, an id and noise."""
    rows = len(tenant)
    return {
        "tenant_name": _column("name", tenant),
        "plan": _column("plan", tenant % 3),
        "status": Column(["200", "500", "503"], failed * rng.integers(1, 3, rows)),
        "error_code": Column([None, "timeout"], failed),
        "request": _column("request", np.arange(rows)),
        **{f"noise{size}": _column("noise", rng.integers(size, size=rows)) for size in (2, 5, 30, 1000)},
    }


def _column(name, codes):
    return Column([f"{name}-{code}" for code in range(codes.max() + 1)], codes)
