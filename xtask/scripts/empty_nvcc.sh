#!/usr/bin/env bash
# Stands in for nvcc when candle is only linted, which needs its kernels' files but not their code.
set -euo pipefail
source_file=$(basename -- "${*: -1}" .cu)
while (($# > 1)); do
    case $1 in
        -o) : >"$2" ;;
        --output-directory) : >"$2/$source_file.ptx" ;;
    esac
    shift
done
