"""Log templates: which messages say the same thing about different values."""

from collections.abc import Mapping

from spikeline.analysis.patterns.masking import collapse, collapse_sql, render, shape_of
from spikeline.analysis.patterns.merging import merge_shapes

__all__ = ["collapse_sql", "mine_patterns"]


def mine_patterns(messages: Mapping[str, int]) -> dict[str, str]:
    """Each message's template, with its variables shown as `<*>`.

    `messages` maps each distinct message to its count. Their order does not matter, but their company does:
    to compare two windows, mine both in one call.
    """
    collapsed = {message: collapse(message) for message in messages}
    shapes = {text: shape_of(text) for text in set(collapsed.values())}
    templates = {shape: render(merged) for shape, merged in merge_shapes(set(shapes.values())).items()}
    return {message: templates[shapes[text]] for message, text in collapsed.items()}
