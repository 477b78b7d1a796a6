"""Finds the variables that look like words, by comparing shapes."""

from collections import defaultdict

from spikeline.analysis.patterns.masking import VARIABLE, Shape


def merge_shapes(shapes: set[Shape]) -> dict[Shape, Shape]:
    """Each shape's template."""
    siblings = defaultdict(list)
    for shape in sorted(shapes):
        for at in range(1, len(shape)):
            siblings[(*shape[:at], " " + VARIABLE, *shape[at + 1 :])].append(shape)
    merged = {shape: template for template, group in siblings.items() if len(group) > 3 for shape in group}
    return {shape: merged.get(shape, shape) for shape in shapes}
