"""Rank the explanations of a spike."""

import numpy as np

from spikeline.analysis.causes.cube import Cause, Cube


def rank_causes(cube: Cube, limit: int = 5) -> list[Cause]:
    """The best explanations, best first. An empty list means that no segment stands out."""
    now, before = np.isin(cube.bucket, cube.spike), np.isin(cube.bucket, cube.baseline)
    timed = bool((cube.total == cube.errors).all())
    causes = []
    for name, column in zip(cube.dimensions, cube.columns, strict=True):
        errors, total, old_errors, old_total = (
            np.bincount(column.codes, counts * rows, len(column.values))
            for rows in (now, before)
            for counts in (cube.errors, cube.total)
        )
        if timed:
            expected = (old_errors + 0.5) * len(cube.spike) / max(len(cube.baseline), 1)
        else:
            expected = (
                total
                * (old_errors + 0.5)
                / (old_total + 0.5 * (old_total.sum() + 1) / (old_errors.sum() + 1))
            )
        seen, usual = errors.sum() + 1e-9, expected.sum() + 1e-9
        rest, usual_rest = seen - errors, usual - expected
        gain = (
            (
                errors * np.log((errors + 1e-9) / (expected + 1e-9))
                + rest * np.log(rest / usual_rest)
                - seen * np.log(seen / usual)
            )
            / 2
            - np.log(len(errors) * len(cube.columns) + 1)
            - 3
        )
        for code in np.flatnonzero((gain > 0) & (errors * usual > expected * seen)):
            value = column.values[code]
            if value is not None and (
                timed or total[code] > errors[code] or old_total[code] > old_errors[code]
            ):
                causes.append(
                    Cause(
                        [{name: value}],
                        float(np.clip((errors[code] - expected[code]) / max(seen - usual, 1), 0, 1)),
                        float(errors[code]),
                        float(expected[code]),
                        None if timed else float(errors[code] / total[code]),
                        None if timed or not old_total[code] else float(old_errors[code] / old_total[code]),
                        float(gain[code]),
                    )
                )
    return sorted(causes, key=lambda cause: -cause.strength)[:limit]
