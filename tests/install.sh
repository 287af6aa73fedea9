#!/usr/bin/env bash
# Installs the package into new environments outside the checkout, and uses it there. Needs uv.
# Usage: tests/install.sh SDIST WHEEL_WITH_KERNELS, which `make test-install` builds.
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
sdist="$(realpath "${1:?name the sdist}")"
wheel="$(realpath "${2:?name a wheel with kernels}")"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE MTP_OPS_CUDA
# Each environment takes the last one's place, so torch's bytecode is compiled only once.
export PYTHONPYCACHEPREFIX="$work/bytecode" TORCHINDUCTOR_VEC_ISA_OK=1
python="${PYTHON:-python3}"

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
  env/bin/python -P "$root/tests/installed.py" "${@:3}"
  $install --no-compile --constraint "$versions" 'mtp-ops[transformers]'
  env/bin/python -P "$root/tests/installed.py" "${@:3}" --transformers
}

without_nvcc uv build --quiet --python "$python" --wheel --out-dir plain "$sdist"
try newest plain/*.whl
without_nvcc try newest "$sdist"
without_nvcc try newest "git+file://$root"
try newest "$wheel" --kernels
try oldest "$wheel" --kernels
