#!/bin/sh
# Has the official client of the AI SDK, in two major versions, drive gunicorn.
# Needs Python and Node.js. What it installs goes into .cache/interop in the checkout. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/../../.."

python=${PYTHON:-.venv/bin/python}
dir=$PWD/.cache/interop/ai-sdk
packages="ai6@npm:ai@6.0.347 ai7@npm:ai@7.1.5 zod@4.6.7"

if ! command -v npm >/dev/null; then
    echo "interop: install Node.js 20 or later, with npm" >&2
    exit 1
fi
if [ "$(cat "$dir/installed" 2>/dev/null)" != "$packages" ]; then
    echo "interop: installing $packages"
    rm -rf "$dir"
    mkdir -p "$dir"
    # shellcheck disable=SC2086 # one word for each package
    npm install --prefix "$dir" --ignore-scripts --no-audit --no-fund --loglevel=error $packages
    echo "$packages" >"$dir/installed"
fi

AI_SDK_PACKAGES=$dir exec "$python" -m pytest tests/interop/ai_sdk/drive.py "$@"
