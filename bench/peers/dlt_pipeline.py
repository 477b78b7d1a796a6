"""Runs in the peers' environment. Loads `orders`, and prints the seconds that took, imports left out."""

import os
import sys
import time

import dlt
from dlt.sources.sql_database import sql_table

disposition, folder = sys.argv[1:]
orders = sql_table(
    # SQLAlchemy only reads the columns, with the driver that dlt brings.
    credentials=os.environ["SOURCE_URL"].replace("postgresql:", "postgresql+psycopg2:", 1),
    table="orders",
    backend="connectorx",
    backend_kwargs={"return_type": "arrow"},
    reflection_level="full_with_precision",
)
destination = dlt.destinations.postgres(os.environ["TARGET_URL"])
pipeline = dlt.pipeline("orders", pipelines_dir=folder, destination=destination, dataset_name="loaded")
start = time.perf_counter()
pipeline.run(orders, write_disposition=disposition, loader_file_format="parquet")
print(time.perf_counter() - start)
