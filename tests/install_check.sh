#!/usr/bin/env bash
# Installs diag outside the checkout, from a built wheel or a git URL, and runs the headline command there.
# Usage: install_check.sh wheel|git TORCH_VERSION [GPU_TO_SIMULATE]
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

package="git+file://$checkout"
if [ "$1" = wheel ]; then
    "$checkout/.venv/bin/python" -m build --outdir . "$checkout" >build.log
    package=$(echo ./*.whl)
fi
"${PYTHON:-python3}" -m venv env
env/bin/pip install --quiet "torch==$2"
env/bin/pip install --quiet "$package"
test -f env/lib/python*/site-packages/diag.pth
cp "$checkout/samples/vit.py" .
if [ $# -gt 2 ]; then
    DIAG_CACHE=$scratch/cache env/bin/diag profile vit.py --backends eager,thunder,compile,reduce-overhead \
        --simulate "$3" --out run
    env/bin/python -c 'import diag; assert not any(run.findings for run in diag.load("run").runs)'
else
    env/bin/diag profile vit.py --backends eager,thunder,compile --out run
fi
grep -q "Thunder's prologue checks" run/results.json
test -s run/report.html
