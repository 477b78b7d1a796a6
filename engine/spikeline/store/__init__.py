"""The timeline store, a Postgres database."""
