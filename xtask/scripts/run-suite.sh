#!/bin/sh
# run [DEVICE]: runs every case under cases/ with the `hal` beside this script, $JOBS at a time.
# A case with a flag file is a call with expected results; any other is a module of check tests.
# On CUDA each runs without early launch too, which must leave a call's results the same to the bit.
set -eu
cd "$(dirname "$0")"
device=${1:-cuda}

# attempt NAME [FLAG]: runs the case in this directory, and writes its results to NAME.out.
attempt() {
    results=$1.out
    shift
    if [ -f flags ]; then
        rm -f "$results"
        # shellcheck disable=SC2046 # One word for each result.
        set -- run --flagfile=flags $(sed -n "s/^--expected_output.*/--output=+$results/p" flags) "$@"
    else
        set -- check "$@"
    fi
    timeout 120 ../../hal "$@" --module="$module" --device="$device"
}

run_case() {
    attempt early || return
    [ "$module" = cuda.vmfb ] || return 0
    attempt plain --early-launch=false || return
    [ ! -f flags ] || cmp plain.out early.out
}

if [ $# -eq 2 ]; then
    cd "cases/$2"
    module=${device%%[:?]*}.vmfb
    if [ ! -f "$module" ]; then
        echo "SKIP $2: iree-compile cannot build $module"
        exit
    fi
    name=$2
    if output=$(run_case 2>&1); then
        echo "PASS $name: $(printf '%s\n' "$output" | tail -n 1)"
    else
        printf 'FAIL %s: status %s\n%s\n' "$name" $? "$(printf '%s\n' "$output" | sed 's/^/    /')"
    fi
    exit
fi

find cases -mindepth 1 -maxdepth 1 -printf '%f\0' | sort -z |
    xargs -0 -r -n 1 -P "${JOBS:-16}" ./run "$device" >log
grep -v '^PASS' log || true
count() { grep -c "^$1" log || true; }
echo "$device: $(count PASS) passed, $(count FAIL) failed, $(count SKIP) skipped; see $PWD/log"
[ "$(count FAIL)" -eq 0 ] && [ "$(count PASS)" -gt 0 ]
