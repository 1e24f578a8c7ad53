#!/bin/sh
# Installs the servers and tools that the tests start, where they are missing.
# Usage: tests/install.sh [STORE]...   (none means all; `faults` adds what the fault run needs)
set -eu
PATH=$PATH:/usr/sbin

missing=
# need PACKAGE THING: the thing is a program, a file, or a Python module.
need() {
    case $2 in
        /*) ls $2 >/dev/null 2>&1 ;;
        *.py) /usr/bin/python3 -c "import ${2%.py}" 2>/dev/null ;;
        *) command -v "$2" >/dev/null ;;
    esac || missing="$missing $1"
}

need_postgres() {
    command -v initdb >/dev/null || need postgresql '/usr/lib/postgresql/*/bin/initdb'
}

need openssl openssl
need procps pgrep
need git git
need gcc cc
[ ! -e /etc/debian_version ] || need libc6-dev /usr/include/stdio.h
[ $# -gt 0 ] || set -- redis postgres mysql zookeeper faults
for store; do
    case $store in
        memory | sqlite) ;;
        redis | sentinel | cluster)
            need redis-server redis-server
            need python3-redis redis.py
            ;;
        postgres)
            need_postgres
            need pgbouncer pgbouncer
            need faketime faketime
            ;;
        mysql)
            need mariadb-server mariadbd
            need faketime faketime
            ;;
        zookeeper)
            need zookeeper /usr/share/java/zookeeper.jar
            need libcurator-recipes-java /usr/share/java/curator-recipes.jar
            need default-jdk-headless javac
            need python3-kazoo kazoo.py
            ;;
        faults)
            need_postgres
            need mariadb-server mariadbd
            need faketime faketime
            ;;
        *)
            echo "unknown store '$store': use memory, sqlite, redis, sentinel, cluster, postgres, mysql or zookeeper" >&2
            exit 2
            ;;
    esac
done
[ -n "$missing" ] || exit 0

if ! command -v apt-get >/dev/null; then
    echo "Install your system's equivalent of these Debian packages:$missing" >&2
    exit 1
fi
echo "Installing:$missing" >&2
echo "A server's package may start a service too. The tests do not use it, so you can disable it." >&2
sudo=
[ "$(id -u)" = 0 ] || sudo=sudo
$sudo apt-get update -qq
# Without --no-remove, apt would take away a MySQL server to make room for MariaDB.
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends --no-remove $missing
