import time
from types import SimpleNamespace

import pytest

from spikeline.sources.file import states
from tests.sources.file.following import Source


@pytest.fixture
def logs(tmp_path, monkeypatch):
    """A folder that is allowed."""
    (folder := tmp_path / "logs").mkdir()
    monkeypatch.setenv("SPIKELINE_FILES", str(folder))
    return folder


@pytest.fixture
def environment(environment, logs):
    return environment | {"SPIKELINE_FILES": str(logs)}


@pytest.fixture
def source(logs, monkeypatch):
    clock = SimpleNamespace(skipped=0, time=time.time, monotonic=lambda: time.monotonic() + clock.skipped)
    monkeypatch.setattr(states, "time", clock)
    return lambda pattern, **options: Source(logs / pattern, clock, **options)
