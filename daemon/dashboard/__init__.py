"""The local web dashboard: its server and backends, and the replay report that shares its timeline."""
