#!/usr/bin/env bash
# Prints the path of SeaweedFS's `weed`, the S3 server that the tests and benchmarks run against.
# If there is none on PATH, installs it from conda-forge into .tools/. Exits 3 if it has no way to.
set -euo pipefail
prefix="$(cd "$(dirname "$0")/.." && pwd)/.tools/seaweedfs"

command -v weed && exit
exec 9<"$0" && flock 9 # test workers may get here together
if [ ! -x "$prefix/bin/weed" ]; then
    if ! conda="$(command -v micromamba || command -v mamba || command -v conda)"; then
        echo "SeaweedFS is missing: put weed on PATH, or install micromamba, mamba or conda" >&2
        exit 3
    fi
    "$conda" create -q -y -p "$prefix" --override-channels -c conda-forge seaweedfs=4.18 >&2
fi
echo "$prefix/bin/weed"
