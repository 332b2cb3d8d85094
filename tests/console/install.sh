#!/usr/bin/env bash
# Installs what the console's tests need: requirements.txt by pip, and Debian's chromium if there is none.
# Safe to repeat: an install that is up to date is left alone.
#
# The Python packages go into TOKENWEIR_CACHE/console (default ~/.cache/tokenweir/console).
# Needs Python 3.11 or newer. CHROMIUM names a browser that is not `chromium` on PATH.
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
dir=${TOKENWEIR_CACHE:-$HOME/.cache/tokenweir}/console
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

fail() {
    echo "error: $1" >&2
    exit 1
}

if ! command -v "${CHROMIUM:-chromium}" >/dev/null; then
    [[ -z ${CHROMIUM:-} ]] || fail "CHROMIUM is $CHROMIUM, which is no program"
    if [[ $(id -u) != 0 ]] || ! command -v apt-get >/dev/null; then
        fail "chromium is missing: install it, or name your browser in CHROMIUM"
    fi
    echo "installing Debian's chromium" >&2
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        chromium fonts-dejavu-core >/dev/null
fi

wanted=$(<"$here/requirements.txt")
[[ -f $dir/installed && $(<"$dir/installed") == "$wanted" ]] && exit

echo "installing Playwright and pytest in $dir" >&2
rm -rf "$dir"
python3 -m venv "$dir"
"$dir/bin/python" -m pip install -q -r "$here/requirements.txt"
echo "$wanted" >"$dir/installed"
