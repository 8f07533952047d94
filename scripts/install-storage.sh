#!/usr/bin/env bash
# Installs the servers and mount programs that the slow tests use: rclone and MinIO from conda-forge
# and Azurite from npm, all into .tools/, and Debian's FUSE programs into the system.
#
# What this machine has no way to install is left out with a note, and its tests are skipped. An
# install that is tried and fails is an error.
set -euo pipefail
tools="$(cd "$(dirname "$0")/.." && pwd)/.tools"
mkdir -p "$tools"
exec 9>"$tools/install.lock" && flock 9

conda="$(command -v micromamba || command -v mamba || command -v conda || true)"
npm="$(command -v npm || true)"

from_conda() {
    "$conda" create -q -y -p "$1" --override-channels -c conda-forge "$2"
}

from_npm() {
    # The date pins the dependencies too.
    "$npm" install --global --prefix "$1" --before 2026-10-01 \
        --ignore-scripts --no-audit --no-fund --no-update-notifier --loglevel error "$2"
}

# install FOLDER INSTALLER PACKAGE. An install that was interrupted, or of another version, is redone.
install() {
    local prefix="$tools/$1" installer="$2" package="$3"
    if grep -sqxF "$package" "$prefix/installed"; then
        return
    fi
    if [ -z "${!installer}" ]; then
        echo "$package is not installed: that needs $installer" >&2
        return
    fi
    rm -rf "$prefix"
    "from_$installer" "$prefix" "$package"
    echo "$package" >"$prefix/installed"
}

# from_debian PROGRAM:PACKAGE... Debian serves only a release's current build, so nothing is pinned.
from_debian() {
    local pair packages=()
    for pair in "$@"; do
        command -v "${pair%:*}" >/dev/null || packages+=("${pair#*:}")
    done
    if [ ${#packages[@]} = 0 ]; then
        return
    fi
    if [ "$EUID" != 0 ] || ! command -v apt-get >/dev/null; then
        echo "${packages[*]} not installed: that needs root and apt-get" >&2
        return
    fi
    local apt=(apt-get -qq -o Acquire::Retries=3 -o DPkg::Lock::Timeout=300)
    "${apt[@]}" update || true # one source may be out of reach; the install tells if that matters
    DEBIAN_FRONTEND=noninteractive "${apt[@]}" install -y --no-install-recommends "${packages[@]}"
}

from_debian fusermount3:fuse3 s3fs:s3fs bindfs:bindfs ip:iproute2 mkfs.ext4:e2fsprogs
install rclone conda rclone=1.73.3
install minio conda minio-server=2025.01.20.14.49.07
install azurite npm azurite@3.35.0 # the last that runs on Node.js 20
