#!/bin/sh
# Refuses a base, a mirror or a builder that would give a wrong image. Plain sh, because another base may have no bash.
# Run `check.sh base` and `check.sh builder` as two steps.
fail() {
    printf 'error: %s\ncode: %s\nfix: %s\n' "$2" "$1" "$3" >&2
    exit 1
}

case $1 in
base)
    # shellcheck disable=SC1091
    if [ -f /etc/os-release ]; then . /etc/os-release; fi
    if [ "${ID:-} ${VERSION_ID:-}" != "debian 13" ]; then
        fail bad-base "the base is ${PRETTY_NAME:-an unknown system}, and the locks are for Debian 13's Python and C library" \
            "set BASE_IMAGE to an image that is built on debian:trixie-slim, or leave it unset"
    fi
    case "${DEBIAN_MIRROR:-} ${DEBIAN_SECURITY_MIRROR:-}" in
    *[@?]*)
        fail credentials-in-argument "a Debian mirror's URL holds credentials, which anyone who pulls the image could read" \
            "take them out, and pass them as a netrc file: --secret id=netrc,src=FILE"
        ;;
    esac
    if [ -e /run/.containerenv ]; then
        touch /first-step
        stat --format %z /first-step >/first-step.time
    fi
    ;;
builder)
    # Buildah's layer cache does not compare mounted files, so it would reuse a step whose wheels have changed.
    # It stores a step by committing it and unpacking it again, which gives each file a new change time.
    if [ -e /first-step ] && [ "$(stat --format %z /first-step)" != "$(cat /first-step.time)" ]; then
        fail bad-builder "Podman is storing layers, and a later build could take outdated ones from its cache" \
            "add --layers=false to \`podman build\`, or set BUILDAH_LAYERS=false"
    fi
    ;;
esac
