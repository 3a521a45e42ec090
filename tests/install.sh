#!/usr/bin/env bash
# Installs as a user would, and runs the README's code. The wheel is built from a git repository of
# the sdist's contents, so that one compilation tries all three.
# Usage: tests/install.sh PYTHON JAX_REQUIREMENT
set -euo pipefail
source=$(cd "$(dirname "$0")/.." && pwd)
python=$("$1" -c "import sys; print(sys.executable)")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export JSA_CUDA=${JSA_CUDA:-OFF} PIP_COMPILE=false

"$python" -m venv builder
builder/bin/pip install --quiet build
builder/bin/python -m build --sdist --outdir dist "$source" >build.log 2>&1 || { cat build.log; exit 1; }
mkdir repository
tar -xf dist/*.tar.gz --directory repository --strip-components 1
git -C repository init --quiet
git -C repository add .
git -C repository -c user.name=test -c user.email=test@localhost commit --quiet -m test

builder/bin/pip wheel --quiet --no-deps --wheel-dir dist "git+file://$work/repository"
"$python" -m zipfile --list dist/*.whl >contents
grep py.typed contents
grep LICENSE contents

"$python" -m venv user
user/bin/pip install --quiet dist/*.whl "$2"
user/bin/python -m jax_sparse_attn
sed -n '/^```python/,/^```$/{/^```/!p}' "$source/README.md" | user/bin/python -
