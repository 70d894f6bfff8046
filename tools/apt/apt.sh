#!/bin/bash
# Runs apt with a build's mirrors, CA and credentials, and leaves none of them in the layer.
#
#   apt.sh install LIST            upgrade the system and install the packages in LIST
#   apt.sh source DIR PACKAGE      put the package's upstream source archive into DIR
#   apt.sh download DIR PACKAGE... save the newest versions of these packages, and what they need, into DIR
#   apt.sh add DIR PACKAGE...      install what `download` has saved, with no network
#   apt.sh fetch DIR PACKAGE LIST...   save all that the others need into DIR, for /offline/debian
set -euo pipefail
export DEBIAN_FRONTEND=noninteractive

offline=/offline/debian
manifest=/offline/manifest.json
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work"/{lists/partial,archives/partial,sources}

apt() {
    local options=(
        -o Dir::State::Lists="$work/lists" -o Dir::Cache="$work" -o Dir::Log="$work"
        -o Dir::Etc::SourceParts="$work/sources" -o Dir::Etc::SourceList=/dev/null
        -o Acquire::Languages=none -o Acquire::Retries=3 -o APT::Sandbox::User=root
        -o APT::Install-Recommends=false -o Dpkg::Use-Pty=0 -o Dpkg::Options::=--force-unsafe-io
    )
    if [[ -f /run/secrets/ca ]]; then options+=(-o Acquire::https::CaInfo="$work/ca.pem"); fi
    if [[ -f /run/secrets/netrc ]]; then options+=(-o Dir::Etc::netrc="$work/netrc"); fi
    apt-get --yes --quiet "${options[@]}" "$@"
}

# The packages of the lists. One marked optional is left out if the offline folder was fetched without it.
packages() {
    local name note
    cat "$@" | while read -r name note; do
        if [[ $note == '# optional'* && -d $offline ]] && ! grep -qF "\"$name\"" "$manifest"; then
            echo "note: the offline folder lacks $name, so the image goes without it" >&2
        elif [[ $name == [!#]* ]]; then
            echo "$name"
        fi
    done
}

# Links the files of the offline folder that its manifest lists, and no others, into the work folder.
link_offline_files() {
    local name
    sed -n 's|^ *"debian/\(.*\)": "[0-9a-f]*",\?\r\?$|\1|p' "$manifest" | while read -r name; do
        mkdir -p "$work/${name%/*}"
        ln -s "$offline/$name" "$work/$name"
    done
}

# Start from the base's own sources, swap in the mirrors that were asked for, and add the fixes if it lacks them.
write_sources() {
    local line mirror
    # shellcheck disable=SC2016
    apt-get -o Dir::Cache="$work" indextargets --no-release-info --format '$(REPO_URI) $(RELEASE) $(COMPONENT)' 'Created-By: Packages' |
        sort -u | while read -r -a line; do
            if [[ ${line[1]} == *-security ]]; then mirror=${DEBIAN_SECURITY_MIRROR:-}; else mirror=${DEBIAN_MIRROR:-}; fi
            for type in "$@"; do echo "$type ${mirror:-${line[0]}} ${line[1]} ${line[2]}"; done
        done > "$work/sources/debian.list"
    if [[ -n ${DEBIAN_SECURITY_MIRROR:-} ]] && ! grep -q -e '-security ' "$work/sources/debian.list"; then
        # shellcheck disable=SC1091
        line=("$DEBIAN_SECURITY_MIRROR" "$(. /etc/os-release && echo "$VERSION_CODENAME-security")" main)
        for type in "$@"; do echo "$type ${line[*]}"; done >> "$work/sources/debian.list"
    fi
}

prepare() {
    if [[ -d $offline ]]; then
        link_offline_files
        return
    fi
    if [[ -f /run/secrets/ca ]]; then
        # The slim base has no certificates of its own.
        for file in /etc/ssl/certs/ca-certificates.crt /run/secrets/ca; do
            if [[ -f $file ]]; then awk 1 "$file"; fi
        done > "$work/ca.pem"
    fi
    # apt sends credentials over plain HTTP only to a machine that is named with that scheme.
    if [[ -f /run/secrets/netrc ]]; then sed 'p; s|machine[[:space:]]\+|&http://|' /run/secrets/netrc > "$work/netrc"; fi
    write_sources "$@"
    apt update --error-on=any
}

download_source() { (mkdir -p "$1" && cd "$1" && apt source --download-only "$2"); }

save_downloads() {
    rm -rf "$work"/{lists,archives}/{partial,lock}
    mkdir -p "$1"
    cp -rL "$work"/{lists,archives,sources} "$1"
}

tidy() {
    find / -xdev -path /opt/venv -prune -o -type f -perm /6000 -exec chmod a-s {} +
    rm -f /var/log/{dpkg,alternatives,fontconfig}.log /var/cache/{apt/*.bin,debconf/*-old,ldconfig/aux-cache}
    rm -f /var/lib/dpkg/*-old
}

case $1 in
install)
    prepare deb
    mapfile -t wanted < <(packages "$2")
    if [[ -d $offline ]]; then wanted+=(--no-download); fi
    apt upgrade "${wanted[@]}"
    tidy
    ;;
download)
    prepare deb
    if [[ -d $offline ]]; then
        # With no archives at hand, apt lists the ones that it needs.
        mv "$work/archives" "$work/offered"
        mkdir -p "$work/archives/partial"
        apt install --no-remove --print-uris "${@:3}" | sed -n "s/^'[^']*' \([^ ]*\) .*/\1/p" |
            while read -r name; do cp "$work/offered/$name" "$work/archives"; done
    else
        apt install --no-remove --download-only "${@:3}"
    fi
    save_downloads "$2"
    ;;
add)
    cp -rs "$2"/{lists,archives,sources} "$work"
    apt install --no-remove --no-download "${@:3}"
    tidy
    ;;
source)
    prepare deb deb-src
    if [[ -d $offline ]]; then cp -rL "$work/source" "$2"; else download_source "$2" "$3"; fi
    ;;
fetch)
    prepare deb deb-src
    mapfile -t wanted < <(packages "${@:4}" && tr ', ' '\n' <<< "${APT:-}" | sed '/^$/d; s/>=.*//')
    apt upgrade --download-only "${wanted[@]}"
    download_source "$2/source" "$3"
    save_downloads "$2"
    ;;
esac
