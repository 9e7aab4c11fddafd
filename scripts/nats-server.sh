#!/bin/sh
# Print the path of a nats-server: an installed one, or else Debian's, unpacked into .cache/ without root.
# Only the path goes to stdout. Where none can be had, say how to install it and exit with 1.
set -u

cache=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)/.cache

use_if_it_runs() {
    if [ -f "$1" ] && "$1" --version >/dev/null 2>&1; then
        printf '%s\n' "$1"
        exit 0
    fi
}

own_apt() {
    apt-get -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/apt" -o Debug::NoLocking=1 "$@"
}

download() {
    apt-get -o Acquire::Retries=1 download nats-server && return
    # The system's package lists are missing or old, and only root may update those: make a set of our own.
    # One unreachable source fails the update but need not fail the download.
    mkdir -p "$work/lists/partial" "$work/apt"
    own_apt -o Acquire::Retries=1 update
    own_apt download nats-server
}

fetch() {
    command -v apt-get >/dev/null && command -v dpkg-deb >/dev/null || return
    mkdir -p "$cache" && work=$(mktemp -d "$cache/fetch.XXXXXX") || return
    trap 'rm -rf "$work"' EXIT
    trap 'exit 1' HUP INT TERM
    echo "Fetching nats-server into $cache" >&2
    if (cd "$work" && download && dpkg-deb -x nats-server_*.deb files) >"$work/log" 2>&1; then
        # A rename, so that a second run at the same time never sees half a file.
        find "$work/files" -type f -path '*bin/nats-server' -exec mv -f {} "$cache/nats-server" \;
    else
        tail -n 3 "$work/log" >&2
    fi
}

use_if_it_runs "${NATS_SERVER:-}"
use_if_it_runs "$(command -v nats-server)"
use_if_it_runs /usr/sbin/nats-server
use_if_it_runs "$cache/nats-server"
fetch
use_if_it_runs "$cache/nats-server"

cat >&2 <<'END'
No nats-server was found, and Debian's could not be fetched. Install it with `apt install nats-server` or
`brew install nats-server`, or put a release from https://github.com/nats-io/nats-server/releases on your PATH.
END
exit 1
