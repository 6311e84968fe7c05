"""PostgreSQL's sort and vacuum memory, predicted."""
