#!/bin/sh
# Builds client.rs against the released crates, which it takes from this repository's history.
# Usage: tests/released/build.sh TARGET_DIR   (the result is TARGET_DIR/debug/examples/released-client)
set -eu
release=dd638d3
target=$(realpath "$1")
root=$(realpath "$(dirname "$0")/../..")

if ! git -C "$root" cat-file -e "$release^{commit}"; then
    echo "The released commit $release is not in this checkout, so its client cannot be tested." >&2
    echo "Use a git clone with its history. A shallow one needs 'git fetch --unshallow'." >&2
    exit 1
fi

rm -rf "$target/released"
mkdir -p "$target/released/crates" "$target/released/workspace/client"
cd "$target/released/crates"
git -C "$root" archive "$release" Cargo.toml README.md lock-macros lock-runtime | tar -x
# One lock file cannot hold two local packages of the same name and version.
sed -i -E 's/version = "(=?)0\.1\.0"/version = "\10.0.0"/' Cargo.toml

# Cargo reuses a built dependency only if its features are the same, and those depend on the whole
# workspace. So the client joins a mirror of this workspace. It is an example, because the features
# of dev-dependencies then count, as they do for `cargo test`.
cd ../workspace
ln -s "$root/lock-macros" "$root/lock-runtime" "$root/examples" "$root/tests" .
cp "$root/Cargo.lock" .
sed 's/^members = \[/&"client", /' "$root/Cargo.toml" >Cargo.toml
cat >client/Cargo.toml <<'MANIFEST'
[package]
name = "released-client"
edition = "2024"

[[example]]
name = "released-client"
path = "../tests/released/client.rs"

[dependencies]
lock-runtime = { path = "../../crates/lock-runtime", features = ["postgres", "mysql", "sqlite", "zookeeper"] }
serde.workspace = true
serde_json.workspace = true
sqlx.workspace = true
tokio.workspace = true
MANIFEST
CARGO_INCREMENTAL=0 "${CARGO:-cargo}" build --workspace --all-features --example released-client --target-dir "$target"
