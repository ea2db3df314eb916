"""Compiler flags shared by GCC, nvcc's host pass and clang-tidy."""

CXX_STANDARD = "-std=c++20"

HOST_FLAGS = [
    "-Wall",
    "-Wextra",
    "-Werror",
    "-fvisibility=hidden",
    # Codec bytes must not depend on whether the compiler fuses a multiply and an add.
    "-ffp-contract=off",
]
