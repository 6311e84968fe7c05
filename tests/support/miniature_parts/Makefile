# These files go over the miniature, and give it what PostgreSQL's makefiles have: objects in several
# directories, a static library that a client does not depend on, and a generated header.
prefix = $(DESTDIR)/usr/local/pgsql
export CFLAGS = -O2 -g -I../include

world-bin: src/include/generated.h
	$(MAKE) -C src/common -f ../parts.mk libcommon.a
	$(MAKE) -C src/backend -f ../parts.mk postgres
	$(MAKE) -C src/bin -f ../parts.mk client

src/include/generated.h: src/include/generated.dat
	cp $< $@

install-world-bin:
	install -D -t $(prefix)/bin src/backend/postgres src/bin/client
	install -D -t $(prefix)/include/server src/include/pg_config.h
	install -D -t $(prefix)/include/server/catalog src/include/catversion.h src/include/pg_control.h
