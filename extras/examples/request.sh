#!/bin/sh
# A rollout with no Python at all. Start a worker first:  rollout-worker --spool runs/spool &
# Usage: request.sh SPOOL [WEIGHTS]
set -eu
spool=$1 weights=${2:-HuggingFaceTB/SmolLM2-135M-Instruct} id=shell-$$-$(date +%s)

printf '{"weights_dir": "%s", "prompts": ["2+2="], "max_tokens": 8}' "$weights" >"$spool/tmp/$id"
mv "$spool/tmp/$id" "$spool/requests/$id.json"

# `ls`, as NFS would go on answering `test -e` from its cache.
until ls "$spool/results" | grep -qx "$id.json"; do sleep 0.2; done
cat "$spool/results/$id.json"
rm "$spool/results/$id.json"
