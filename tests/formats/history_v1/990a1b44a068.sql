BEGIN TRANSACTION;
CREATE TABLE facts (name TEXT PRIMARY KEY, json TEXT NOT NULL);
INSERT INTO "facts" VALUES('study','{"variants": ["source=/home/user/my repo@00a782e5a3d67927fcfe4d1b64fbd7755c7b1567,name=reference", "source=/home/user/my repo@990a1b44a068db37ae3702b0eea4eaa4bbb5bff0,name=990a1b44a068"], "series": [], "bisect": null, "workloads": ["cost.sql"], "base": "", "set": {}, "sweep": {}, "setup": "", "from_cluster": "", "database": "", "log_line_prefix": "", "measure": [], "metric": "cost", "primary": [], "steady": false, "memory": "", "scale": null, "rounds": 3, "budget": null, "margin": 2.0, "timeout": 600.0, "ignore_rows": false, "profile": false, "seed": 267357696713410, "directory": "/home/user"}');
INSERT INTO "facts" VALUES('environment','{"pagelab": "0.1.0", "cpu": "AMD EPYC", "cores": 2, "memory_bytes": 25276125184, "kernel": "Linux 6.18.44-fc-v5701", "libc": "glibc 2.36", "filesystem": "tmpfs", "cpu_governor": "", "transparent_huge_pages": "always [madvise] never", "load_average": 16.29, "started": "2027-01-01T07:51:57+00:00"}');
INSERT INTO "facts" VALUES('variants','[{"label": "reference", "spec": "source=/home/user/my repo@00a782e5a3d67927fcfe4d1b64fbd7755c7b1567,block=8k,name=reference", "version": "18.6", "identity": "0c0910e819b0", "bindir": "/home/user/home/builds/18.6-8k-105875220d6c/bin", "relinked": false, "source": "commit 00a782e5a3d67927fcfe4d1b64fbd7755c7b1567", "patches": [], "compiler": "gcc (Debian 12.2.0-14+deb12u1) 12.2.0", "configure": "''--prefix=/usr/local/pgsql'' ''--enable-debug'' ''--with-blocksize=8'' ''--with-icu'' ''--with-lz4'' ''--with-zstd'' ''--with-ssl=openssl'' ''--with-libxml'' ''--with-libxslt'' ''--with-uuid=e2fs'' ''--with-system-tzdata=/usr/share/zoneinfo'' ''CC=gcc'' ''CFLAGS=-O2''", "cflags": "-Wall -Wmissing-prototypes -Wpointer-arith -Wdeclaration-after-statement -Werror=vla -Wendif-labels -Wmissing-format-attribute -Wimplicit-fallthrough=3 -Wcast-function-type -Wshadow=compatible-local -Wformat-security -fno-strict-aliasing -fwrapv -fexcess-precision=standard -Wno-format-truncation -Wno-stringop-truncation -g -O2", "ldflags": "-Wl,--as-needed -Wl,-rpath,''/../lib'',--enable-new-dtags"}, {"label": "990a1b44a068", "spec": "source=/home/user/my repo@990a1b44a068db37ae3702b0eea4eaa4bbb5bff0,block=8k,name=990a1b44a068", "version": "18.6", "identity": "f49c8694d673", "bindir": "/home/user/home/builds/18.6-8k-657f6462fe7f/bin", "relinked": false, "source": "commit 990a1b44a068db37ae3702b0eea4eaa4bbb5bff0", "patches": [], "compiler": "gcc (Debian 12.2.0-14+deb12u1) 12.2.0", "configure": "''--prefix=/usr/local/pgsql'' ''--enable-debug'' ''--with-blocksize=8'' ''--with-icu'' ''--with-lz4'' ''--with-zstd'' ''--with-ssl=openssl'' ''--with-libxml'' ''--with-libxslt'' ''--with-uuid=e2fs'' ''--with-system-tzdata=/usr/share/zoneinfo'' ''CC=gcc'' ''CFLAGS=-O2''", "cflags": "-Wall -Wmissing-prototypes -Wpointer-arith -Wdeclaration-after-statement -Werror=vla -Wendif-labels -Wmissing-format-attribute -Wimplicit-fallthrough=3 -Wcast-function-type -Wshadow=compatible-local -Wformat-security -fno-strict-aliasing -fwrapv -fexcess-precision=standard -Wno-format-truncation -Wno-stringop-truncation -g -O2", "ldflags": "-Wl,--as-needed -Wl,-rpath,''/../lib'',--enable-new-dtags"}]');
INSERT INTO "facts" VALUES('seed','267357696713410');
INSERT INTO "facts" VALUES('binaries','["0c0910e819b0", "f49c8694d673"]');
INSERT INTO "facts" VALUES('workloads','{"cost": {"name": "cost", "case": "", "kind": "sql", "dataset": {"cluster": "", "database": "", "generator": "", "scale": 0.0, "setup": [], "setup_file": "", "settle": true, "then_crash_after": []}, "run": ["SELECT current_setting(''random_page_cost'')::float AS cost"], "before": [], "check": [], "builtin": "", "clients": 1, "transactions": 200, "direct_io": false, "expect_plan": "", "metric": ["cost"], "measures": [], "settings": {}, "sort_rows": 0, "sort_tuple_bytes": 0, "point": {}, "is_forecast_point": false, "is_counted": false, "steady": false, "memory": "", "is_sliced": false, "weights": [], "protocol": "", "connect": false, "rate": 0.0, "max_tries": 1, "variables": {}, "standby": ""}}');
INSERT INTO "facts" VALUES('cluster','""');
INSERT INTO "facts" VALUES('setup_file','[""]');
INSERT INTO "facts" VALUES('series','[]');
INSERT INTO "facts" VALUES('sweeps','[]');
INSERT INTO "facts" VALUES('forecasts','{"cost": [{}, {}]}');
INSERT INTO "facts" VALUES('tunings','{"cost": {"given": [{"archive_mode": "off", "autovacuum": "off", "bgwriter_lru_maxpages": "0", "checkpoint_timeout": "1d", "log_checkpoints": "off", "log_line_prefix": "%n ", "max_logical_replication_workers": "0", "max_wal_size": "256GB", "restart_after_crash": "off"}, {"archive_mode": "off", "autovacuum": "off", "bgwriter_lru_maxpages": "0", "checkpoint_timeout": "1d", "log_checkpoints": "off", "log_line_prefix": "%n ", "max_logical_replication_workers": "0", "max_wal_size": "256GB", "restart_after_crash": "off"}], "effective": [{"archive_mode": "off", "autovacuum": "off", "autovacuum_worker_slots": "16", "backend_flush_after": "0", "bgwriter_flush_after": "512kB", "bgwriter_lru_maxpages": "0", "block_size": "8192", "checkpoint_flush_after": "256kB", "checkpoint_timeout": "86400s", "client_encoding": "UTF8", "commit_timestamp_buffers": "256kB", "data_checksums": "on", "datestyle": "ISO, MDY", "debug_assertions": "off", "default_text_search_config": "pg_catalog.english", "dynamic_shared_memory_type": "posix", "effective_cache_size": "4GB", "io_combine_limit": "128kB", "io_max_combine_limit": "128kB", "lc_messages": "C", "lc_monetary": "C", "lc_numeric": "C", "lc_time": "C", "log_checkpoints": "off", "log_timezone": "Etc/UTC", "max_connections": "100", "max_logical_replication_workers": "0", "max_wal_size": "256GB", "min_parallel_index_scan_size": "512kB", "min_parallel_table_scan_size": "8MB", "min_wal_size": "80MB", "multixact_member_buffers": "256kB", "multixact_offset_buffers": "128kB", "notify_buffers": "128kB", "random_page_cost": "100", "restart_after_crash": "off", "segment_size": "1GB", "serializable_buffers": "256kB", "shared_buffers": "128MB", "subtransaction_buffers": "256kB", "temp_buffers": "8MB", "timezone": "Etc/UTC", "transaction_buffers": "256kB", "wal_block_size": "8192", "wal_buffers": "4MB", "wal_writer_flush_after": "1MB"}, {"archive_mode": "off", "autovacuum": "off", "autovacuum_worker_slots": "16", "backend_flush_after": "0", "bgwriter_flush_after": "512kB", "bgwriter_lru_maxpages": "0", "block_size": "8192", "checkpoint_flush_after": "256kB", "checkpoint_timeout": "86400s", "client_encoding": "UTF8", "commit_timestamp_buffers": "256kB", "data_checksums": "on", "datestyle": "ISO, MDY", "debug_assertions": "off", "default_text_search_config": "pg_catalog.english", "dynamic_shared_memory_type": "posix", "effective_cache_size": "4GB", "io_combine_limit": "128kB", "io_max_combine_limit": "128kB", "lc_messages": "C", "lc_monetary": "C", "lc_numeric": "C", "lc_time": "C", "log_checkpoints": "off", "log_timezone": "Etc/UTC", "max_connections": "100", "max_logical_replication_workers": "0", "max_wal_size": "256GB", "min_parallel_index_scan_size": "512kB", "min_parallel_table_scan_size": "8MB", "min_wal_size": "80MB", "multixact_member_buffers": "256kB", "multixact_offset_buffers": "128kB", "notify_buffers": "128kB", "random_page_cost": "115", "restart_after_crash": "off", "segment_size": "1GB", "serializable_buffers": "256kB", "shared_buffers": "128MB", "subtransaction_buffers": "256kB", "temp_buffers": "8MB", "timezone": "Etc/UTC", "transaction_buffers": "256kB", "wal_block_size": "8192", "wal_buffers": "4MB", "wal_writer_flush_after": "1MB"}], "warnings": []}}');
INSERT INTO "facts" VALUES('failures','{}');
INSERT INTO "facts" VALUES('profile_warnings','[]');
INSERT INTO "facts" VALUES('hosts','{}');
INSERT INTO "facts" VALUES('moments_passed','0');
INSERT INTO "facts" VALUES('looks','{}');
INSERT INTO "facts" VALUES('decided','[]');
INSERT INTO "facts" VALUES('commits','[]');
INSERT INTO "facts" VALUES('has_steps','false');
INSERT INTO "facts" VALUES('steps','{}');
INSERT INTO "facts" VALUES('skipped','{}');
INSERT INTO "facts" VALUES('warnings','{}');
INSERT INTO "facts" VALUES('surveys','{"cost": {"observations": [{"seconds": 0.000313066999297007, "writes": false, "is_repeatable": true, "latency_seconds": 0, "plan": "Result", "counters": {"buffers": 0.0, "temp_bytes": 0.0, "wal_written_bytes": 0.0, "wal_bytes": 0.0, "table_bytes": 0.0, "index_bytes": 0.0, "toast_bytes": 0.0}, "overridden_settings": [], "database_settings": {}}, {"seconds": 0.0002809879988490138, "writes": false, "is_repeatable": true, "latency_seconds": 0, "plan": "Result", "counters": {"buffers": 0.0, "temp_bytes": 0.0, "wal_written_bytes": 0.0, "wal_bytes": 0.0, "table_bytes": 0.0, "index_bytes": 0.0, "toast_bytes": 0.0}, "overridden_settings": [], "database_settings": {}}], "can_rotate": false, "warnings": [], "recounts": []}}');
INSERT INTO "facts" VALUES('paces','{"cost": [2, 253]}');
INSERT INTO "facts" VALUES('is_complete','true');
CREATE TABLE hosts (round INTEGER PRIMARY KEY REFERENCES rounds, host TEXT NOT NULL);
CREATE TABLE readings (
        round INTEGER NOT NULL REFERENCES rounds, workload TEXT NOT NULL, variant INTEGER NOT NULL,
        turn INTEGER NOT NULL, meter TEXT NOT NULL, value REAL NOT NULL,
        PRIMARY KEY (workload, round, variant, turn, meter)
    ) WITHOUT ROWID;
INSERT INTO "readings" VALUES(0,'cost',0,0,'time',1.20796999908634461462e-04);
INSERT INTO "readings" VALUES(0,'cost',0,1,'time',8.09208300051977857947e-03);
INSERT INTO "readings" VALUES(0,'cost',1,0,'time',2.98058999760542064905e-04);
INSERT INTO "readings" VALUES(0,'cost',1,1,'time',9.14092099992558360099e-03);
INSERT INTO "readings" VALUES(1,'cost',0,0,'time',1.75469000168959610164e-04);
INSERT INTO "readings" VALUES(1,'cost',0,1,'time',6.45767899914062581956e-03);
INSERT INTO "readings" VALUES(1,'cost',1,0,'time',2.89282999801798723638e-04);
INSERT INTO "readings" VALUES(1,'cost',1,1,'time',3.99659399954543914645e-03);
INSERT INTO "readings" VALUES(2,'cost',0,0,'time',3.3619100031501147896e-04);
INSERT INTO "readings" VALUES(2,'cost',0,1,'time',4.54563399944163393229e-03);
INSERT INTO "readings" VALUES(2,'cost',1,0,'time',0.0117124620010145);
INSERT INTO "readings" VALUES(2,'cost',1,1,'time',3.58179599970753770321e-03);
CREATE TABLE records (
        round INTEGER NOT NULL REFERENCES rounds, workload TEXT NOT NULL, variant INTEGER NOT NULL,
        json TEXT NOT NULL, PRIMARY KEY (workload, round, variant)
    );
CREATE TABLE rounds (round INTEGER PRIMARY KEY, seconds REAL NOT NULL);
INSERT INTO "rounds" VALUES(0,2.37518800100042426493e+00);
INSERT INTO "rounds" VALUES(1,2.70420385000034);
INSERT INTO "rounds" VALUES(2,2.29608238800028630066e+00);
CREATE TABLE samples (
        round INTEGER NOT NULL REFERENCES rounds, workload TEXT NOT NULL, variant INTEGER NOT NULL,
        turn INTEGER NOT NULL, value REAL NOT NULL, work INTEGER NOT NULL, latencies BLOB NOT NULL,
        PRIMARY KEY (workload, round, variant, turn)
    ) WITHOUT ROWID;
INSERT INTO "samples" VALUES(0,'cost',0,0,100.0,1,X'');
INSERT INTO "samples" VALUES(0,'cost',0,1,100.0,1,X'');
INSERT INTO "samples" VALUES(0,'cost',1,0,115.0,1,X'');
INSERT INTO "samples" VALUES(0,'cost',1,1,115.0,1,X'');
INSERT INTO "samples" VALUES(1,'cost',0,0,100.0,1,X'');
INSERT INTO "samples" VALUES(1,'cost',0,1,100.0,1,X'');
INSERT INTO "samples" VALUES(1,'cost',1,0,115.0,1,X'');
INSERT INTO "samples" VALUES(1,'cost',1,1,115.0,1,X'');
INSERT INTO "samples" VALUES(2,'cost',0,0,100.0,1,X'');
INSERT INTO "samples" VALUES(2,'cost',0,1,100.0,1,X'');
INSERT INTO "samples" VALUES(2,'cost',1,0,115.0,1,X'');
INSERT INTO "samples" VALUES(2,'cost',1,1,115.0,1,X'');
COMMIT;
PRAGMA user_version = 2;
