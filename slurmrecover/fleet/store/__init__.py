"""The fleet database, on SQLite or PostgreSQL.

`intake` gathers reports, and `ingest` writes them to the tables of `schema`. `rollups` sums the samples, `results`
follows interrupted jobs, and `boards` remembers GPUs' serials. `imports` holds past faults, whose nodes and models
`names` matches with the daemons'. `retention` deletes what is old. `database` opens it, and runs the `migrations`.
"""
