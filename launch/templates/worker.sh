#!/bin/bash
# Runs on every TPU worker. Each action is safe to repeat, as gcloud does when ssh drops.
cd "$(dirname "$0")" || exit 1
here=$PWD
attempt=$here/attempt-$2

job() {
    exec "$here/venv/bin/python" {{arguments}}
}

use_setup() {
    # Sourced, so that what it exports reaches the job.
    if [[ -f setup.sh ]]; then source ./setup.sh; fi
    cd "$here"
}

# A process id alone could belong to someone else after a reboot.
is_running() {
    grep -qaF "$here" "/proc/$(cat "$attempt/$1" 2>/dev/null || echo none)/cmdline" 2>/dev/null
}

case $1 in
install)
    [[ -f installed ]] && exit 0
    set -e
    trap 'echo "{{setup_failed}}"' EXIT
    use_setup
    trap - EXIT
    # The image's own Python may be too old for seqjax. uv fetches another if need be.
    if ! command -v uv >/dev/null; then
        python3 -m pip install --quiet --upgrade --target tools uv
        PATH=$here/tools/bin:$PATH
    fi
    rm -rf venv
    uv venv --quiet --python {{python}} venv
    uv pip install --quiet --python venv/bin/python --constraint {{constraints}} {{requirement}}
    touch installed
    ;;
start)
    mkdir "$attempt" 2>/dev/null || exit 0
    setsid nohup bash "$here/worker.sh" run "$2" </dev/null >"$attempt/log" 2>&1 &
    for _ in {1..200}; do [[ -s $attempt/keeper ]] && exit 0; sleep 0.05; done
    exit 1
    ;;
run)
    trap : TERM  # A shutdown signals seqjax too; this shell stays to record how it ended.
    echo $$ >"$attempt/keeper"
    (
        echo $BASHPID >"$attempt/job"
        # Without JAX_PLATFORMS, JAX falls back to the CPU if the TPU fails to start.
        export {{coordinator}}={{auto}} JAX_PLATFORMS=tpu,cpu PYTHONUNBUFFERED=1
        set -e
        use_setup
        job
    )
    echo "$? $(date +%s.%N)" >"$attempt/ending.new"
    mv "$attempt/ending.new" "$attempt/ending"
    ;;
poll)
    # In this order, a job that ends meanwhile is not taken for lost, and its log is whole.
    if is_running keeper; then state=running; else state=lost; fi
    [[ -f $attempt/ending ]] && state=$(cat "$attempt/ending")
    size=$(stat -c %s "$attempt/log" 2>/dev/null || echo 0)
    start=$((size > 262144 ? size - 262144 : 0))
    text=$(tail -c +$((start + 1)) "$attempt/log" 2>/dev/null | head -c $((size - start)) | gzip | base64 -w 0)
    printf '\nseqjax-worker,%s,%s,%s,end\n' "$state" "$start" "$text"
    ;;
TERM | KILL)
    if is_running job; then kill -s "$1" "$(cat "$attempt/job")" || true; fi
    ;;
esac
