#!/usr/bin/env bash
# Installs the package into new environments outside the checkout, and uses it there. Needs uv.
#   tests/install.sh         a wheel built from the sdist, without nvcc or transformers
#   tests/install.sh full    the wheel, the sdist and a git URL of HEAD, with and without each; then
#                            the wheel with kernels on the oldest torch
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE MTP_OPS_CUDA
export MTP_OPS_CUDA_ARCHITECTURES=90a-real
python="${PYTHON:-python3}"

form="${1:-quick}"

# CMake looks in the system's folders too, so taking nvcc off PATH would not hide it.
without_nvcc() {
  { type -ap nvcc || true; } | xargs -r dirname | sed 's/.*/list(APPEND CMAKE_IGNORE_PATH "&")/' >hide.cmake
  (unset CUDACXX CUDA_HOME && CMAKE_ARGS="-DCMAKE_PROJECT_INCLUDE=$work/hide.cmake" "$@")
}

# Usage: try newest|oldest SOURCE [--kernels]. uv lays torch down, since it is quicker than pip.
try() {
  echo "== $*"
  local versions="$root/requirements-$1.txt" install="env/bin/pip install --quiet --no-cache-dir"
  rm -rf env
  uv venv --quiet --seed --python "$python" env
  uv pip install --quiet --python env "$(grep ^torch "$versions")"
  $install "$2"
  env/bin/python -I "$root/tests/installed.py" "${@:3}"
  [[ $form == full ]] || return 0
  $install --no-compile --constraint "$versions" 'mtp-ops[transformers]'
  env/bin/python -I "$root/tests/installed.py" "${@:3}" --transformers
}

uv build --quiet --python "$python" --sdist --out-dir . "$root"
sdist="$(echo "$work"/*.tar.gz)"
without_nvcc uv build --quiet --python "$python" --wheel --out-dir plain "$sdist"
try newest plain/*.whl
[[ $form == full ]] || exit 0

for source in "$sdist" "git+file://$root"; do
  without_nvcc try newest "$source"
  try newest "$source" --kernels
done
uv build --quiet --python "$python" --wheel --out-dir kernels "$sdist"
try newest kernels/*.whl --kernels
try oldest kernels/*.whl --kernels
