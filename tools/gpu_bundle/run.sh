#!/usr/bin/env bash
set -euo pipefail

usage() {
  cat <<'USAGE'
Usage: run [--out DIR] [--only REGEX] [--sanitize] [-- GOOGLETEST_FLAG...]

Runs kvfold's GPU tests. Fails if there is no GPU, or if a test fails or is skipped.

  --out DIR     where device.json, summary.txt and each test's .xml and .log go (default: results)
  --only REGEX  only the programs in tests.txt that match, such as ^default/ or decode
  --sanitize    run under compute-sanitizer (from PATH): memcheck, then racecheck
USAGE
}

die() {
  echo "run: $*" >&2
  exit 2
}

bundle=$(dirname "$(readlink -f "$0")")
out=results
only=
modes=(plain)
while (($#)); do
  case $1 in
    --out) out=${2:?--out needs a directory} && shift ;;
    --only) only=${2:?--only needs a regular expression} && shift ;;
    --sanitize)
      command -v compute-sanitizer >/dev/null || die "--sanitize needs compute-sanitizer on PATH"
      modes=(memcheck racecheck)
      ;;
    -h | --help) usage && exit ;;
    --) shift && break ;;
    *) die "unknown argument $1; see --help" ;;
  esac
  shift
done

mapfile -t tests < <(grep -E -e "$only" "$bundle/tests.txt")
((${#tests[@]})) || die "no program in $bundle/tests.txt matches '$only'"
device=$("$bundle/bin/require_gpu")
mkdir -p "$out"
out=$(readlink -f "$out")
tee "$out/device.json" <<<"$device"
: >"$out/summary.txt"

# What Bazel gives a test: its data under the working directory, and a scratch directory.
export TEST_SRCDIR=$bundle/runfiles TEST_WORKSPACE=kvfold
TEST_TMPDIR=$(mktemp -d)
export TEST_TMPDIR
trap 'rm -rf "$TEST_TMPDIR"' EXIT
cd "$TEST_SRCDIR/$TEST_WORKSPACE"

status=0
for mode in "${modes[@]}"; do
  launcher=()
  [[ $mode == plain ]] || launcher=(compute-sanitizer --tool "$mode" --error-exitcode 1)
  for test in "${tests[@]}"; do
    stem=$out/$mode/$test start=$SECONDS result=PASSED
    mkdir -p "$(dirname "$stem")"
    XML_OUTPUT_FILE=$stem.xml "$bundle/bin/guard" "${launcher[@]}" "$bundle/$test" "$@" \
      >"$stem.log" 2>&1 || { result=FAILED status=1 && tail -n 40 "$stem.log"; }
    echo "$result $mode $test $((SECONDS - start))s" | tee -a "$out/summary.txt"
  done
done
exit "$status"
