#!/bin/sh
# Sends conversations to the gateway at $1 for ever, so that the dashboard has something to show.
set -u

user=0
while :; do
    user=$((user + 1))
    messages='{"role":"system","content":"You keep the weir on the river, and answer in one short paragraph."}'
    # Each turn repeats the ones before it, which is what a prefix cache is for.
    for turn in 1 2 3 4 5 6; do
        messages=$messages',{"role":"user","content":"Visitor '$user' asks how high the water stands at gate '$turn'."}'
        curl --silent --show-error --fail --max-time 30 --output /dev/null "$1/v1/chat/completions" \
            --header 'content-type: application/json' \
            --data '{"model":"qwen3","user":"u'$user'","stream":true,"max_tokens":8000,"messages":['"$messages"']}' ||
            sleep 1
        messages=$messages',{"role":"assistant","content":"It stands a hand below the mark."}'
    done
done
