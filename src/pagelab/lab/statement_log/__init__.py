"""A server's log of statements as a workload.

`source` checks the files, `entries` reads them, `transactions` puts their statements together, and `script`
stores those in order. The `player` replays them on one server, as the `client` of a side.
"""
