"""Fields that describe a failure or measure an event, and so are never offered as its cause."""

from functools import lru_cache

from spikeline.analysis.conventions import words
from spikeline.normalize.layout import is_level

_FAILURE_WORDS = frozenset(
    "error errors err errno exception exc stack stacktrace traceback failure failed severity".split()  # noqa: SIM905
)
_LAST_WORDS = frozenset(
    """
    status outcome result success ok reason message msg body text retries attempt
    duration latency elapsed took ms seconds nano time timestamp ts at
    """.split()  # noqa: SIM905
)


@lru_cache(maxsize=4096)
def is_symptom(field: str) -> bool:
    """By its name. The search for causes finds the others by how they behave."""
    spelt = words(field).split()
    if is_level(field) or _FAILURE_WORDS.intersection(spelt):
        return True
    if spelt[-1:] == ["code"]:
        return len(spelt) == 1 or spelt[-2] in ("status", "response", "http", "exit", "grpc")
    return bool(spelt) and spelt[-1] in _LAST_WORDS
