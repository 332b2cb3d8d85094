#!/usr/bin/env bash
# Installs what the deployment tests need: packages.txt from conda-forge, and requirements.txt by pip.
# Safe to repeat: an install that is up to date is left alone.
#
# Everything goes into TOKENWEIR_CACHE/deploy (default ~/.cache/tokenweir/deploy).
# Needs Linux x86-64 and micromamba.
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
dir=${TOKENWEIR_CACHE:-$HOME/.cache/tokenweir}/deploy
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

fail() {
    echo "error: $1" >&2
    exit 1
}

wanted=$(cat "$here/packages.txt" "$here/requirements.txt")
[[ -f $dir/installed && $(<"$dir/installed") == "$wanted" ]] && exit

[[ $(uname -sm) == "Linux x86_64" ]] || fail "the tools are pinned for Linux x86-64, not $(uname -sm)"
command -v micromamba >/dev/null ||
    fail "micromamba is missing: put it on PATH; it installs Kubernetes, Helm and Valkey"

echo "installing Kubernetes, Helm, Valkey and the other tools in $dir" >&2
rm -rf "$dir"
micromamba create -y -q -p "$dir" --override-channels -c conda-forge --file "$here/packages.txt"
"$dir/bin/python" -m pip install -q -r "$here/requirements.txt"
echo "$wanted" >"$dir/installed"
