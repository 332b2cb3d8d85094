#!/usr/bin/env bash
# A real llama.cpp server on CPU with a small chat model, for tests.
#
#   llamacpp.sh install DIR          install llama-server and build the GGUF files in DIR
#   llamacpp.sh serve PORT [args]    run it on 127.0.0.1:PORT; args go to llama-server
#
# serve finds the installation through LLAMACPP_DIR.
# LLAMACPP_MODEL=tuned selects the GGUF that embeds sampling defaults (default: plain).
# LLAMACPP_BUILD=NUMBER makes install take another of conda-forge's builds.
# Needs micromamba.
set -euo pipefail

LLAMA_BUILD=${LLAMACPP_BUILD:-9222}
MODEL=HuggingFaceTB/SmolLM2-135M-Instruct

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
export DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1

usage() {
    sed -n '2,10s/^# \{0,1\}//p' "${BASH_SOURCE[0]}" >&2
    exit 2
}

install() {
    mkdir -p "$1"
    local dir stamp
    dir=$(cd "$1" && pwd)
    stamp=$({ declare -f install; echo "$LLAMA_BUILD $MODEL"; cat "$here/llamacpp/to_gguf.py"; } | cksum)
    if [[ $(cat "$dir/stamp" 2>/dev/null) != "$stamp" ]]; then
        rm -rf "$dir/env" "$dir/stamp"
        micromamba create -y -q -p "$dir/env" --override-channels -c conda-forge \
            "llama.cpp=$LLAMA_BUILD=cpu*" python=3.11 pip
        "$dir/env/bin/python" -m pip install -q --root-user-action=ignore \
            gguf==0.19.0 huggingface_hub==1.33.0 numpy==2.3.5
        "$dir/env/bin/python" "$here/llamacpp/to_gguf.py" "$MODEL" "$dir"
        echo "$stamp" >"$dir/stamp"
    fi
    echo "ready: LLAMACPP_DIR=$dir $0 serve PORT"
}

serve() {
    local port=$1 dir=${LLAMACPP_DIR:?set LLAMACPP_DIR to the folder given to install}
    shift
    [[ -f $dir/stamp ]] || { echo "not installed: run '$0 install DIR' first" >&2; exit 1; }
    cd "$dir"
    exec env/bin/llama-server --model "${LLAMACPP_MODEL:-plain}.gguf" --alias smollm2 \
        --host 127.0.0.1 --port "$port" --offline --no-webui --metrics \
        --ctx-size 4096 --threads 1 --cache-ram 256 "$@"
}

[[ $# -ge 2 ]] || usage
case $1 in
    install) install "$2" ;;
    serve) shift; serve "$@" ;;
    *) usage ;;
esac
