"""Table to table beside dlt, with tables of other shapes."""

from bench.shapes import OF_ROWS, STAMPED
from bench.suites.mirror import compare


async def run(rig, report):
    for shape in [STAMPED, *OF_ROWS]:
        await compare(rig, report, shape, f"Mirror of {shape.name}", at_least=1.5)
