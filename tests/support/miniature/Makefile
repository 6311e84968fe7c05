prefix = $(DESTDIR)/usr/local/pgsql

world-bin:
	$(CC) src/backend/main.c -o src/backend/postgres

install-world-bin:
	install -D src/backend/postgres $(prefix)/bin/postgres
	install -D src/include/pg_config.h $(prefix)/include/server/pg_config.h
	mkdir $(prefix)/include/server/catalog
	echo '#define CATALOG_VERSION_NO 202506291' >$(prefix)/include/server/catalog/catversion.h
	echo '#define PG_CONTROL_VERSION 1800' >$(prefix)/include/server/catalog/pg_control.h
