#!/usr/bin/env bash
# Runs a test so that it cannot pass without a GPU, by skipping or by running nothing.
set -euo pipefail

"$(dirname "$0")/require_gpu"
# GoogleTest and pytest write their report to $XML_OUTPUT_FILE.
rm -f "$XML_OUTPUT_FILE"
"$@"
if grep -qE 'result="skipped"|<skipped' "$XML_OUTPUT_FILE"; then
  echo "A GPU test was skipped, which counts as a failure." >&2
  exit 1
fi
# pytest fails by itself when nothing ran.
if ! grep -qE 'result="completed"|<testsuite name="pytest"' "$XML_OUTPUT_FILE"; then
  echo "No test ran, which counts as a failure." >&2
  exit 1
fi
