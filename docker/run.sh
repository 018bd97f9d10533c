#!/usr/bin/env bash
# Usage: docker/run.sh DATA_FOLDER [COMMAND...]
# Runs the image with what GPUDirect Storage needs, and the folder at /data.
set -euo pipefail

data=$(realpath "${1:?name the folder that holds the data}")
shift
flags=(--rm --gpus all --ipc=host --ulimit memlock=-1 --cap-add IPC_LOCK)
flags+=(-v /run/udev:/run/udev:ro -v "$data:/data")
shopt -s nullglob
for device in /dev/nvidia-fs*; do
    flags+=(--device "$device")
done
if [ -t 0 ]; then
    flags+=(-it)
fi
exec docker run "${flags[@]}" "${IMAGE:-framefeed}" "$@"
