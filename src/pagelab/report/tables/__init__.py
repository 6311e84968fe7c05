"""One table, in every text form."""
