"""Reads a Postgres table or view by following a cursor column, or a table by `replication`. See docs/postgres.md.

Declaring a source: `catalog` describes the table, `discovery`, `proposal` and `completion` choose options, and
`plan` resolves them. A poll, in `cursor_job`: `table_probe` sees how the table and its `transactions` stand, `reader`
reads ranges of the `cursor`, and `novelty` drops the rows that were delivered before. `deletes` finds those that are
gone, and `column_changes` records migrations.
"""
