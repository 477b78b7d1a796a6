"""Judges whether the words that take turns at one position are values, or make different messages."""

import math
import re

from spikeline.analysis.patterns.masking import VARIABLE, Shape
from spikeline.analysis.patterns.vocabulary import NAMING_WORDS, PREPOSITIONS, STATES, is_common

# How many different names prove a variable, by what surrounds them.
NAMES_WHEN_INTRODUCED = 2
NAMES_IN_A_SENTENCE = 3
NAMES_IN_A_PHRASE = 5
NAMES_ANYWHERE = 10

SENTENCE_WORDS = 3
"""With fewer constant words than this, two different messages are easily alike by chance."""

_SYMBOL = re.compile(r"[a-z][A-Z]|_")


def word_of(token: str) -> str:
    return token.lstrip().lower()


def is_word(token: str) -> bool:
    return token[-1:].isalpha() or len(token) > 2


def values_in_slot(group: list[Shape], at: int, known_names: set[str]) -> set[str]:
    """The words at a position that are values. `known_names` were values somewhere else."""
    tokens = {shape[at] for shape in group}
    has_variable = VARIABLE in map(word_of, tokens)
    shape = min(group)
    if _is_subject(shape, at):
        tokens = {token for token in tokens if not _SYMBOL.search(token)}
    words = {word_of(token) for token in tokens if is_word(token)} - STATES
    names = {word for word in words if not is_common(word)}
    # A value that is plainly one, or was one elsewhere, counts for more than a new name.
    evidence = len(names) + 2 * has_variable + len(names & known_names)
    if len(names) + has_variable < 2 or evidence < _names_needed(shape, at):
        return set()
    # Some users are called "backup" or "test", so prose words join when names outnumber them.
    return words if 2 * (len(names) + has_variable) > len(words) + 1 else names


def _is_subject(shape: Shape, at: int) -> bool:
    """Whether this is where programs name the function, component or field that a message is about."""
    return not any(map(is_word, shape[:at])) or shape[at + 1 : at + 2] in (("(",), ("=",), (" =",))


def _names_needed(shape: Shape, at: int) -> float:
    context = sum(map(is_word, shape[:at] + shape[at + 1 :]))
    if context == 0:
        return math.inf
    in_sentence = context >= SENTENCE_WORDS
    if _is_subject(shape, at):
        if context > SENTENCE_WORDS and shape[at + 1 : at + 2] != (":",):
            return NAMES_IN_A_SENTENCE
        return NAMES_IN_A_PHRASE if in_sentence else NAMES_ANYWHERE
    previous = word_of(shape[at - 1])
    if previous in NAMING_WORDS or (previous in (":", "(", "[") and word_of(shape[at - 2]) in NAMING_WORDS):
        return NAMES_WHEN_INTRODUCED
    if previous in PREPOSITIONS or (previous, *shape[at + 1 : at + 2]) in (("(", ")"), ("[", "]")):
        return NAMES_WHEN_INTRODUCED if in_sentence else NAMES_IN_A_SENTENCE
    return NAMES_IN_A_SENTENCE if in_sentence else NAMES_IN_A_PHRASE
