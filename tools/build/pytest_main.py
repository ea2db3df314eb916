"""The entry point of every pytest_test."""

import os
import sys

import pytest

if __name__ == "__main__":
    options = [
        "--import-mode=importlib",
        "-pno:cacheprovider",
        f"--junitxml={os.environ['XML_OUTPUT_FILE']}",
        f"--basetemp={os.environ['TEST_TMPDIR']}/pytest",
        f"-k={os.environ.get('TESTBRIDGE_TEST_ONLY', '')}",  # Bazel's --test_filter
    ]
    sys.exit(pytest.main(options + sys.argv[1:]))
