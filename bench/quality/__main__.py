"""python -m bench.quality [--data FOLDER] [--quick] [--only PART] [--kind KIND] [--cases N] [--seed FIRST]"""

import argparse
import logging
import os
from pathlib import Path

import anyio

from bench.quality import generated, public, timing
from bench.quality.driver import throwaway_server

PARTS = ["incidents", "quiet", "real", "series", "timing"]
# Seeds below this one were seen while the method was developed.
FIRST_SEED = 920_000


async def measure(options):
    count = options.cases or (2 if options.quick else 50)
    seeds = range(options.seed, options.seed + count)
    every = 4 if options.quick else 1
    parts = options.only or PARTS
    if "timing" in parts:
        await timing.measure(0.02 if options.quick else 1)
    async with throwaway_server() as driver:
        if "incidents" in parts:
            await generated.incidents(driver, seeds, options.kind)
        if "quiet" in parts:
            await generated.quiet_hours(driver, seeds)
        if not options.data:
            print("The real incidents and series were left out: name their folder with --data.")
            return
        if "real" in parts:
            await public.real_incidents(driver, options.data / "incidents", every)
        if "series" in parts:
            await public.real_series(driver, options.data / "series", every)


def main():
    parser = argparse.ArgumentParser(description="Measures how often investigate_spike is right.")
    data = os.environ.get("SPIKELINE_TEST_DATA")
    parser.add_argument(
        "--data", type=Path, default=data, help="the folder that holds incidents/ and series/"
    )
    parser.add_argument("--quick", action="store_true", help="a few cases of each part")
    parser.add_argument("--only", choices=PARTS, action="append", help="one part; may be repeated")
    parser.add_argument(
        "--kind", choices=generated.CASES, action="append", help="one kind of incident; may be repeated"
    )
    parser.add_argument("--cases", type=int, help="how many of each generated kind")
    parser.add_argument("--seed", type=int, default=FIRST_SEED, help="the first seed of the generated cases")
    logging.disable(logging.INFO)
    anyio.run(measure, parser.parse_args())


if __name__ == "__main__":
    main()
