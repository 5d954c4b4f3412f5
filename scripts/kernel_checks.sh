# What scripts/emulate and scripts/sanitize share. They source it from the project's root.

# read_arguments "CHECKS" ARGUMENT...: sets $short, $checks and $python.
read_arguments() {
  local known=$1 argument
  short= checks=
  for argument in "${@:2}"; do
    if [ "$argument" = --short ]; then
      short=1
    elif [[ " $known " == *" $argument "* ]]; then
      checks+=" $argument"
    else
      sed -n '2,/^set /s/^# \?//p' "scripts/${0##*/}" >&2
      exit 2
    fi
  done
  checks=${checks:-$known}
  [ "${PYTHON:-}" ] || scripts/install test
  python=$("${PYTHON:-.venv/bin/python}" -c 'import sys; print(sys.executable)')
  "$python" -c 'import nanobind' 2>/dev/null || "$python" -m pip install --quiet --disable-pip-version-check nanobind
  export PYTHONSAFEPATH=1 PYTHONPATH=$PWD/tests OPENBLAS_NUM_THREADS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
  unset QUANTKIT_ISA PYTHONDONTWRITEBYTECODE
}

# build_kernels FOLDER CMAKE_OPTION...: prints the module's path.
build_kernels() {
  mkdir -p "$1"
  if ! { cmake -S . -B "$1" -Dnanobind_DIR="$("$python" -m nanobind --cmake_dir)" "${@:2}" &&
    cmake --build "$1" --parallel "${JOBS:-$(nproc)}"; } >"$1/log" 2>&1; then
    cat "$1/log" >&2
    return 1
  fi
  echo "$1"/_native*.so
}

# conformance SETS CASES PYTHON...: tests those kernel sets of $module, or of the installed one. A short run has CASES
# cases of each test. A sanitizer writes straight to the descriptor and exits, so pytest must not capture that.
conformance() {
  "${@:3}" -m pytest --quiet --assert=plain --capture=sys -p no:cacheprovider -p support.short_run --confcutdir tests/backends \
    ${module:+--kernels-from="$module"} ${short:+--cases="$2" --cases-seed="${SEED:-0}"} -k "$1" \
    --ignore tests/backends/cuda --ignore tests/backends/test_torch.py tests/backends
}

# Each check is a function of its name, and runs in a shell of its own.
run_checks() {
  local check
  for check in $checks; do
    printf '== %s (%d s in)\n' "$check" "$SECONDS"
    ("$check")
  done
  printf '== Passed in %d s\n' "$SECONDS"
}
