import json
import os
import shutil
import subprocess
import tomllib
import zipfile
from pathlib import Path

import anyio
import pytest

from spikeline_tools import TOOLS
from tests.support.requirements import require

ROOT = Path(__file__).parents[2]
MANIFEST = json.loads((ROOT / "manifest.json").read_text())


@pytest.fixture(scope="module")
def bundle():
    """Packing also installs the npm packages."""
    npm = require(shutil.which("npm"), "needs Node and npm")
    subprocess.run([npm, "run", "bundle"], cwd=ROOT / "bundle", check=True)
    return ROOT / "dist" / "spikeline.mcpb"


async def drive(transport, *target, variables=None):
    command = ["node", ROOT / "bundle" / "drive.js", transport, *target]
    seen = json.loads(
        (await anyio.run_process(command, env=os.environ | (variables or {}), stderr=None)).stdout
    )
    assert seen["tools"] == [tool.name for tool in TOOLS]
    assert seen["created"]["source"]["name"] == transport
    assert seen["queried"]["events"] == []
    assert seen["investigated"]["spike"] is None
    assert seen["refused"] is True


def test_the_manifest_matches_the_project():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

    assert {tool["name"] for tool in MANIFEST["tools"]} == {tool.name for tool in TOOLS}
    assert (MANIFEST["version"], MANIFEST["description"]) == (project["version"], project["description"])
    assert MANIFEST["compatibility"]["runtimes"]["python"] == project["requires-python"]


@pytest.mark.usefixtures("bundle", "agent")
async def test_the_typescript_sdk_drives_streamable_http_and_sse(settings):
    await drive("http", settings.url)
    await drive("sse", settings.url)


async def test_the_unpacked_bundle_is_valid_and_its_command_serves_stdio(bundle, environment, tmp_path):
    require(shutil.which("uv"), "needs uv")
    folder = tmp_path / "Claude Extensions"
    with zipfile.ZipFile(bundle) as archive:
        archive.extractall(folder)
    packed = {path.name for path in folder.iterdir()}
    await anyio.run_process([ROOT / "bundle/node_modules/.bin/mcpb", "validate", folder / "manifest.json"])
    config = MANIFEST["server"]["mcp_config"]
    arguments = [argument.replace("${__dirname}", str(folder)) for argument in config["args"]]

    # An option that the user leaves unset arrives as its placeholder.
    await drive("stdio", config["command"], *arguments, variables=config["env"] | environment)

    assert packed == {"engine", "server", "tools", "LICENSE", "README.md", "manifest.json", "pyproject.toml"}
    assert (folder / MANIFEST["server"]["entry_point"]).is_file()
