# What the reference's examples take for granted. test_reference_examples.py reads this before each of them.

# The measurements are made short, and the checks small.
pagelab() {
    case "$*" in
    compare*--steady*) set -- "$@" --budget 20s ;;
    compare*--setup* | compare*--from-cluster* | compare*.sql* | compare*.pgbench* | compare*pgbench-*) set -- "$@" --rounds 3 ;;
    compare* | series*) set -- "$@" --rounds 3 --scale 0.1 ;;
    advise*--window*) ;;
    advise\ postgresql:*) set -- "$@" --window 2s ;;
    advise*--workload*) set -- "$@" --candidate 4k --budget 5s ;;
    "builds check"*) set -- "$@" --only test_setup ;;
    esac
    command pagelab "$@"
}

stopped() {
    mkdir -p "$(dirname "$1")"
    cp -a "$TEMPLATE/cluster" "$1"
}

running() {
    stopped "$1"
    pagelab exec pg_ctl -D "$1" -l "$1/server.log" -o "-p $PGPORT" start
}

# This keeps `builds prune` away from the cache that the other tests use.
own_home() {
    cp -al "$PAGELAB_HOME" home
    mkdir home/cache && cp -a "$PAGELAB_CACHE/sources" home/cache
    export PAGELAB_HOME="$PWD/home" PAGELAB_CACHE=
}

measured() {
    [ -d "$TEMPLATE/RUN" ] || (cd "$TEMPLATE" && pagelab compare 8k 4k --workload seq-scan --margin 90% --out RUN)
    cp -a "$TEMPLATE/RUN" RUN
}

# This makes the cluster that `stopped` copies, a log of what it did next, and the files of a user.
make_template() {
    mkdir files files/logs
    pagelab initdb live --username postgres --auth trust --spec set.wal_level=logical
    pagelab exec pg_ctl -D live -l live/server.log start
    cat >files/schema.sql <<'SQL'
CREATE TABLE orders (id int PRIMARY KEY, total int);
INSERT INTO orders SELECT n, n FROM generate_series(1, 50000) AS n;
SQL
    echo 'SELECT sum(total) FROM orders;' | tee files/report.sql >files/read.pgbench
    printf '%s\n' '\set id random(1, 50000)' 'UPDATE orders SET total = total + 1 WHERE id = :id;' |
        tee files/orders.pgbench >files/write.pgbench
    echo 'SELECT 8 AS mem_allocated, 1.5 AS load_ms, 3 AS hits;' >files/bench.sql
    pagelab exec createdb shop
    pagelab exec psql -X -f files/schema.sql shop
    pagelab exec pg_dump -Fc -f files/shop.dump shop
    pagelab exec pg_dump -f files/shop.sql shop
    pagelab exec pg_dumpall | zstd >files/all.sql.zst
    pagelab exec pg_ctl -D live stop
    cp -a live cluster

    printf '%s\n' "logging_collector = on" "log_destination = 'stderr,csvlog,jsonlog'" "log_filename = 'all.log'" \
        "log_line_prefix = '%m [%p] %u@%d/%a '" "log_min_duration_statement = 0" >>live/postgresql.conf
    pagelab exec pg_ctl -D live -l live/server.log start
    pagelab exec pgbench -n -t 2000 -f files/orders.pgbench shop
    pagelab exec pg_ctl -D live stop
    cp live/log/all.log files/logs
    cp live/log/all.csv files/postgresql.csv
    head -n 1000 live/log/all.json | gzip >files/monday.json.gz
    tail -n +1001 live/log/all.json >files/tuesday.json
    cp -r live/pg_wal files/archive
}
