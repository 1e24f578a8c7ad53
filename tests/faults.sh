#!/bin/sh
# Runs worker processes under seeded faults, and checks their history. See docs/fault-run.md.
# Usage: tests/faults.sh [--seed N] [--seconds S] [--store NAME]... [--together]
set -eu
cd "$(dirname "$0")/.."

stores=$(echo "$*" | grep -oE -- '--store[ =][a-z]+' | cut -c9-)
tests/install.sh ${stores:+faults $stores}
# Naming a test gives the dependencies the features that they have in tests/run.sh, so the two
# scripts share one build.
cargo build --quiet --workspace --all-features --bin lock-faults --test harness
exec "${CARGO_TARGET_DIR:-target}/debug/lock-faults" "$@"
