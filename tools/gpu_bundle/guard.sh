#!/usr/bin/env bash
# Runs a GoogleTest command so that it cannot pass without a GPU, by skipping or by running nothing.
set -euo pipefail

"$(dirname "$0")/require_gpu"
# GoogleTest writes its report to $XML_OUTPUT_FILE.
rm -f "$XML_OUTPUT_FILE"
"$@"
if grep -q 'result="skipped"' "$XML_OUTPUT_FILE"; then
  echo "A GPU test was skipped, which counts as a failure." >&2
  exit 1
fi
if ! grep -q 'result="completed"' "$XML_OUTPUT_FILE"; then
  echo "No test ran, which counts as a failure." >&2
  exit 1
fi
