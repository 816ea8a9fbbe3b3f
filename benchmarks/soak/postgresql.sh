# postgresql.sh serve | load SECONDS: Debian's PostgreSQL, and pgbench at 20 transactions a second.
PATH=$(ls -d /usr/lib/postgresql/*/bin | tail -n 1):$PATH
if [ "$1" = serve ]; then
    # PostgreSQL refuses to run as root.
    mkdir db && chmod 755 . && chown nobody db
    as_nobody="setpriv --reuid nobody --regid nogroup --clear-groups"
    $as_nobody initdb -N -U soak db >/dev/null
    exec $as_nobody postgres -D db -h 127.0.0.1 -p 8000 -k '' -c fsync=off
fi
export PGHOST=127.0.0.1 PGPORT=8000 PGUSER=soak PGDATABASE=postgres
until pg_isready -q; do sleep 1; done
pgbench -q -i -s 5 && exec pgbench -c 4 -R 20 -T "$2"
