#!/bin/bash
# Runs apt with a build's mirrors, CA and credentials, and leaves none of them in the layer.
#
#   apt.sh install LIST            upgrade the system and install the packages in LIST
#   apt.sh source PACKAGE DIR      put the installed version's upstream source archive into DIR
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
    if [[ -d $offline ]]; then options+=(--no-download); fi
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

# Start from the base's own sources, and swap in the mirrors that were asked for.
write_sources() {
    local line mirror
    for mirror in "${DEBIAN_MIRROR:-}" "${DEBIAN_SECURITY_MIRROR:-}"; do
        if [[ $mirror == *://*[@?]* ]]; then
            echo "error: a Debian mirror's URL holds credentials, which would be stored in the image's history" >&2
            echo "code: credentials-in-argument" >&2
            echo "fix: take them out of the URL and pass them as a netrc file: --secret id=netrc,src=FILE" >&2
            exit 1
        fi
    done
    # shellcheck disable=SC2016
    apt-get -o Dir::Cache="$work" indextargets --no-release-info --format '$(REPO_URI) $(RELEASE) $(COMPONENT)' 'Created-By: Packages' |
        sort -u | while read -r -a line; do
            if [[ ${line[1]} == *-security ]]; then mirror=${DEBIAN_SECURITY_MIRROR:-}; else mirror=${DEBIAN_MIRROR:-}; fi
            for type in "$@"; do echo "$type ${mirror:-${line[0]}} ${line[1]} ${line[2]}"; done
        done > "$work/sources/debian.list"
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

download_source() { (mkdir -p "$2" && cd "$2" && apt source --download-only "$1"); }

save_downloads() {
    rm -r "$work"/{lists,archives}/{partial,lock}
    cp -r "$work"/{lists,archives,sources} "$1"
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
    apt upgrade "${wanted[@]}"
    tidy
    ;;
download)
    if [[ ! -d $offline ]]; then
        prepare deb
        apt install --no-remove --download-only "${@:3}"
        save_downloads "$2"
    fi
    ;;
add)
    if [[ -d $offline ]]; then link_offline_files; else cp -rs "$2"/{lists,archives,sources} "$work"; fi
    apt install --no-remove --no-download "${@:3}"
    tidy
    ;;
source)
    if [[ -d $offline ]]; then
        link_offline_files
        cp -rL "$work/source" "$3"
    else
        prepare deb deb-src
        download_source "$(dpkg-query --show --showformat '${source:Package}=${source:Version}' "$2")" "$3"
    fi
    ;;
fetch)
    prepare deb deb-src
    mapfile -t wanted < <(packages "${@:4}" && tr ', ' '\n' <<< "${APT:-}" | sed '/^$/d; s/>=.*//')
    apt upgrade --download-only "${wanted[@]}"
    download_source "$3" "$2/source"
    save_downloads "$2"
    ;;
esac
