MODULES = page_size
EXTENSION = page_size
DATA = page_size--1.0.sql

PG_CONFIG = pg_config
PGXS := $(shell $(PG_CONFIG) --pgxs)
include $(PGXS)
