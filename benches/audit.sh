#!/usr/bin/env bash
# Speed and memory of `tokenweir audit list`, beside jq. Needs jq, zstd and GNU time.
# Usage: benches/audit.sh [BINARY]
set -euo pipefail
cd "$(dirname "$0")/.."
bin=${1:-$(cargo build --quiet --profile dist && echo "${CARGO_TARGET_DIR:-target}/dist/tokenweir")}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
each=10000

"$bin" demo --requests $each --audit-dir "$work/demo" >/dev/null
"$bin" audit list --json --dir "$work/demo" | head -n $each >"$work/real"
# The worst case: no two records have the same parameters.
awk '{ sub(/"seed":\{/, "\"seed\":{\"requested\":" NR ","); print }' "$work/real" >"$work/seeded"
zstd -q "$work/real" "$work/seeded"
echo "$(($(wc -c <"$work/real") / each)) bytes a record, $(($(wc -c <"$work/real.zst") / each)) compressed"

# Hard links, so that 10 million records take the room of 10,000.
folder() {
    mkdir "$work/$1"
    for i in $(seq $(($2 / each))); do ln "$work/$3" "$work/$1/$i.$4"; done
}
folder small 100000 real jsonl
folder plain 1000000 real jsonl
folder 1m 1000000 real.zst jsonl.zst
folder 10m 10000000 real.zst jsonl.zst
folder seeds 1000000 seeded.zst jsonl.zst

measure() {
    /usr/bin/time -o "$work/time" -f '%U %S %M' "${@:3}" >/dev/null
    awk -v name="$1" -v n="$2" \
        '{ printf "%-32s %9d records %8d a CPU second %6.1f MiB\n", name, n, n / ($1 + $2), $3 / 1024 }' "$work/time"
}
measure 'list, compressed' 1000000 "$bin" audit list --dir "$work/1m"
measure 'list, plain' 1000000 "$bin" audit list --dir "$work/plain"
measure 'list --outcome refused --json' 1000000 "$bin" audit list --dir "$work/1m" --outcome refused --json
measure 'list, a new seed in each' 1000000 "$bin" audit list --dir "$work/seeds"
measure 'jq, the same filter, plain' 100000 jq -c 'select(.outcome == "refused")' "$work"/small/*
measure 'list, compressed' 10000000 "$bin" audit list --dir "$work/10m"
