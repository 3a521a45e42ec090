#!/usr/bin/env bash
# Installs as a user would, from a wheel of the sdist and then from git, and runs the README's code.
# Usage: tests/install.sh PYTHON JAX_REQUIREMENT
set -euo pipefail
source=$(cd "$(dirname "$0")/.." && pwd)
python=$("$1" -c "import sys; print(sys.executable)")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export JSA_CUDA=${JSA_CUDA:-OFF}

install_and_run() {
  "$python" -m venv --clear user
  user/bin/pip install --quiet --no-compile "$@"
  user/bin/python -m jax_sparse_attn
  sed -n '/^```python/,/^```$/{/^```/!p}' "$source/README.md" | user/bin/python -
}

"$python" -m venv builder
builder/bin/pip install --quiet build
builder/bin/python -m build --outdir dist "$source" >build.log 2>&1 || { cat build.log; exit 1; }
"$python" -m zipfile --list dist/*.whl >contents
grep py.typed contents
grep LICENSE contents
install_and_run dist/*.whl "$2"

# What is in the folder now, which need not be a repository or be committed.
tar -xf dist/*.tar.gz
cd jax_sparse_attn-*/
git init --quiet && git add . && git -c user.name=test -c user.email=test@localhost commit --quiet -m test
repository=$PWD
cd ..
install_and_run "git+file://$repository" "$2"
