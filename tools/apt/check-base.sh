#!/bin/sh
# Refuses a base that is not Debian 13. Plain sh, because another base may have no bash.
# shellcheck disable=SC1091
if [ -f /etc/os-release ]; then . /etc/os-release; fi
if [ "${ID:-} ${VERSION_ID:-}" != "debian 13" ]; then
    echo "error: the base is ${PRETTY_NAME:-an unknown system}, and the locks are for Debian 13's Python and C library" >&2
    echo "code: bad-base" >&2
    echo "fix: set BASE_IMAGE to an image that is built on debian:trixie-slim, or leave it unset" >&2
    exit 1
fi
