import gc
import json
import os
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import hypothesis
import pytest
from jsonschema import Draft202012Validator

from spikeline.core.settings import Settings
from tests.support.agent import ADMIN_TOKEN, admin_http, free_port, in_process
from tests.support.citus import Citus, wipe
from tests.support.keyring import isolated_environment
from tests.support.postgres import connected
from tests.support.shared_postgres import SharedPostgres

# Otherwise each server that a test starts would compile every module again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    # Otherwise each full garbage collection walks every imported module again.
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _each_reply_schema_is_checked_once():
    """An MCP client checks a tool's schema before it checks the first reply, which is a fifth of a short test."""
    check = Draft202012Validator.check_schema
    check_once = cache(lambda text: check(json.loads(text)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Draft202012Validator, "check_schema", lambda schema: check_once(json.dumps(schema)))
        yield


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def postgres():
    with SharedPostgres() as server:
        yield server


@pytest.fixture(scope="session")
def citus():
    if not (url := os.environ.get("SPIKELINE_TEST_STORE")):
        pytest.skip("SPIKELINE_TEST_STORE does not give the URL of a Citus coordinator")
    return Citus(url)


@pytest.fixture(scope="session")
def citus_url(citus):
    with citus.database() as url:
        citus.add_extension(url)
        yield url


@pytest.fixture
def store_url(postgres, request):
    """An empty store: on Citus if SPIKELINE_TEST_STORE is set."""
    if os.environ.get("SPIKELINE_TEST_STORE"):
        wipe(url := request.getfixturevalue("citus_url"))
        yield url
    else:
        # Other tests may be about a store's first start, or its upgrade.
        with postgres.database(postgres.migrated if "agent" in request.fixturenames else "template0") as url:
            yield url


@pytest.fixture
async def store(store_url):
    """A connection to the store's database, past Spikeline."""
    async with connected(store_url) as connection:
        yield connection


@pytest.fixture
def environment(tmp_path, store_url, monkeypatch):
    """The variables of a fresh Spikeline. They are also set in this process."""
    variables = {
        "SPIKELINE_HOME": str(tmp_path / "home"),
        "SPIKELINE_STORE": store_url,
        "SPIKELINE_PORT": str(free_port()),
        "SPIKELINE_TOKEN": ADMIN_TOKEN,
        **isolated_environment(tmp_path / "home"),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return variables


@pytest.fixture
def settings(environment):
    return Settings()


@pytest.fixture
async def agent(settings):
    async with in_process(settings) as agent:
        yield agent


@pytest.fixture
async def http(agent, settings):
    """A client of the agent's server, with the admin token."""
    async with admin_http(settings.url) as client:
        yield client


@pytest.fixture(autouse=True)
def afterwards():
    """Takes what may end only once Spikeline has stopped, whatever the order of a test's fixtures.

    DROP DATABASE waits for every login in progress. It also blocks the loop of a Spikeline in this process, whose
    login would then last until Postgres gives it up, after a minute.
    """
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def app_url(postgres, afterwards):
    """An empty database for tables to read."""
    return afterwards.enter_context(postgres.database())


@pytest.fixture
async def app(app_url):
    async with connected(app_url) as connection:
        yield connection


@pytest.fixture
def warehouse_url(postgres, afterwards):
    """An empty database for sinks to write."""
    return afterwards.enter_context(postgres.database())


@pytest.fixture
async def warehouse(warehouse_url):
    async with connected(warehouse_url) as connection:
        yield connection


@pytest.fixture(scope="session")
def public_data():
    folder = os.environ.get("SPIKELINE_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("SPIKELINE_TEST_DATA does not name the folder of public data")
    return Path(folder)
