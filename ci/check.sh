#!/usr/bin/env bash
# Every check that needs no GPU, quickest first. Run ci/install.sh once before.
set -euo pipefail
cd "$(dirname "$0")/.."
export CARGO_INCREMENTAL=0 PATH="$PWD/target/tools/lint/bin:$PATH"

# Runs a command on the tracked files that match a pattern, if there are any.
on_files() {
    git ls-files -z -- "$1" | xargs -0 --no-run-if-empty "${@:2}"
}

set -x
cargo fmt --all --check
on_files '*.sh' shellcheck .ci/run
on_files '*.py' ruff check --no-cache
on_files '*.py' ruff format --no-cache --check
# One at a time, since they are separate scripts. The compilers they import are not installed.
on_files '*.py' --max-args=1 mypy --strict --ignore-missing-imports --cache-dir=target/mypy
cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
for feature in cpu cuda nccl nvtx tracy; do
    cargo clippy --locked --package hal-cli --no-default-features --features $feature -- -D warnings
done
RUSTDOCFLAGS="-D warnings" cargo doc --locked --workspace --no-deps --all-features
cargo xtask test
cargo xtask loom
cargo xtask codegen --check
cargo test --locked --package hal-trace --features tracy --test cpu tracy
cargo xtask candle
cargo xtask ptx
cargo xtask cross
cargo xtask last-release
cargo xtask adopt
