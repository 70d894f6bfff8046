#!/bin/bash
# Fills /opt/onednn with the user's own oneDNN source, or else with Debian's library and the private headers
# of the same version, which only its source package has.
set -euo pipefail
here=$(dirname "$0")

if [[ -d $here/onednn ]]; then exec cp -r "$here/onednn" /opt/onednn; fi
mkdir -p /opt/onednn/{include,lib}
tar -xf "$here"/source/*.orig.tar.* -C /opt/onednn --strip-components=1 --no-same-owner \
    --wildcards --no-wildcards-match-slash '*/LICENSE' '*/src'
cp -r /usr/include/dnnl* /usr/include/oneapi /opt/onednn/include
soname=$(objdump -p /usr/lib/*/libdnnl.so | awk '$1 == "SONAME" { print $2 }')
cp /usr/lib/*/libdnnl.so "/opt/onednn/lib/$soname"
cp "$here/onednn.cmake" /opt/onednn/CMakeLists.txt
