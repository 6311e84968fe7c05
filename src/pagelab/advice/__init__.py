"""Which block size to use: what the storage allows, what the data allows, and what measures best."""
