"""dlt at its fastest: connectorx to read, Parquet between, ADBC to write, and telemetry off."""

import os
from pathlib import Path

import anyio

from bench.peers.environment import programs


async def load(source_url, target_url, disposition, folder):
    """Seconds to load `orders` into `loaded.orders`."""
    environment = os.environ | {
        "SOURCE_URL": source_url,
        "TARGET_URL": target_url,
        "RUNTIME__DLTHUB_TELEMETRY": "false",
        "DLT_DATA_DIR": folder,
    }
    # -P keeps this folder off the path, where this file would hide the real dlt.
    command = [programs() / "python", "-P", Path(__file__).with_name("dlt_pipeline.py"), disposition, folder]
    result = await anyio.run_process(command, env=environment, check=False)
    assert result.returncode == 0, result.stderr.decode()
    return float(result.stdout.split()[-1])
