"""A process that uses a home's private store until its input closes: `store_copy.py HOME [USER_ID]`."""

import asyncio
import json
import os
import sys
from pathlib import Path

import psutil  # noqa: F401 (loaded now, as the interpreter's folder may be closed to USER_ID)

from spikeline.store.private import private_store


async def main(home):
    async with private_store(home, lambda message: None) as store:
        print(json.dumps(store.connect_arguments), flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    for user in map(int, sys.argv[2:]):
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    asyncio.run(main(Path(sys.argv[1])))
