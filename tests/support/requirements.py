"""What a test does when the machine lacks something that it needs."""

import os

import pytest


def require(found, reason):
    """Return `found` if it is there. Else skip, or fail where everything is meant to be installed."""
    if found:
        return found
    if os.environ.get("SPIKELINE_TEST_REQUIRE_ALL") == "1":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
