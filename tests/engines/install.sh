#!/usr/bin/env bash
# Installs what the real-engine tests need: their tools, Prometheus, promtool, vLLM, SGLang and llama.cpp.
# Safe to repeat: a part that is up to date is left alone.
#
# Everything goes into TOKENWEIR_CACHE (default ~/.cache/tokenweir), about 11 GB.
# Needs Linux x86-64, Python 3.11 and micromamba, and either promtool on PATH or apt.
set -euo pipefail

PROMETHEUS=2.34.0

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
cache=${TOKENWEIR_CACHE:-$HOME/.cache/tokenweir}
export DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1 PIP_DISABLE_PIP_VERSION_CHECK=1

fail() {
    echo "error: $1" >&2
    exit 1
}

find_python() {
    local python
    for python in python3.11 python3; do
        if "$python" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 11))' 2>/dev/null; then
            echo "$python"
            return
        fi
    done
    fail "Python 3.11 is missing: put it on PATH as python3.11"
}

install_tools() {
    local dir=$cache/tools
    cmp -s "$here/requirements.txt" "$dir/installed" && return
    [[ -x $dir/bin/pip ]] || "$python" -m venv "$dir"
    "$dir/bin/python" -m pip install -q -r "$here/requirements.txt"
    cp "$here/requirements.txt" "$dir/installed"
}

install_prometheus() {
    local dir=$cache/prometheus
    compgen -G "$dir/conda-meta/prometheus-$PROMETHEUS-*.json" >/dev/null && return
    rm -rf "$dir"
    micromamba create -y -q -p "$dir" --override-channels -c conda-forge "prometheus=$PROMETHEUS"
}

# conda-forge's Prometheus comes without promtool. Debian's is unpacked, not installed: that needs no
# root and starts no service.
install_promtool() (
    dir=$cache/promtool
    [[ -x $dir/promtool ]] && return
    rm -rf "$dir"
    mkdir -p "$dir/apt/lists/partial"
    cd "$dir/apt"
    if command -v promtool >/dev/null; then
        cp "$(command -v promtool)" ../promtool
    else
        command -v apt-get >/dev/null || fail "promtool is missing: put it on PATH"
        options=(-qq -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD" -o "APT::Sandbox::User=$(id -un)")
        apt-get "${options[@]}" update
        # Since Debian 13 it is a package of its own.
        apt-get "${options[@]}" download promtool 2>/dev/null || apt-get "${options[@]}" download prometheus
        dpkg -x ./*.deb unpacked
        mv unpacked/usr/bin/promtool ..
    fi
    rm -rf "$dir/apt"
)

[[ $(uname -sm) == "Linux x86_64" ]] || fail "the engines are pinned for Linux x86-64, not $(uname -sm)"
command -v micromamba >/dev/null ||
    fail "micromamba is missing: put it on PATH; it installs Prometheus, llama.cpp and SGLang's PyTorch"
python=$(find_python)
mkdir -p "$cache"
cache=$(cd "$cache" && pwd)

echo "installing the tools and Prometheus in $cache" >&2
install_tools
install_prometheus
install_promtool
for engine in llamacpp vllm sglang; do
    echo "installing $engine" >&2
    PATH=$cache/tools/bin:$PATH "$here/$engine.sh" install "$cache/$engine" >/dev/null
done
