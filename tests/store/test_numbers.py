import duckdb
import pytest

from spikeline.store.columnar import json_sql
from spikeline.store.columnar.sql import number_sql

SPELLINGS = {
    "1.5": 1.5,
    "12ms": 12,
    "1.5 s": 1500,
    "250µs": 0.25,
    "40ns": 4e-5,
    "1h2m3.5s": 3_723_500,
    "0s": 0,
}
NO_NUMBERS = ["5m", "ms", "s", "12 mss", "1e999", "inf", " 5", "items", "took 5s"]


def test_a_duration_is_its_number_of_milliseconds():
    texts = [*SPELLINGS, *NO_NUMBERS]

    rows = duckdb.execute(f"SELECT {number_sql('text')} FROM unnest(?) AS texts(text)", [texts]).fetchall()

    assert [number for (number,) in rows] == [SPELLINGS.get(text) for text in texts]


@pytest.mark.parametrize(
    ("document", "path"),
    [(r'{"\u0061":1}', ("a",)), ('{"a":[1]}', ("a", "0")), (r'{"a\/b":1}', ("a/b",)), ('{"a" :1}', ("a",))],
)
def test_no_spelling_of_a_key_is_skipped_unparsed(document, path):
    sql = f"SELECT {json_sql.may_have('raw', path)}, {json_sql.text_at('raw', path)} FROM (SELECT ? AS raw)"

    assert duckdb.execute(sql, [document]).fetchall() == [(True, "1")]
