"""Compiler flags shared by GCC and nvcc's host pass."""

CXX_STANDARD = "-std=c++20"

HOST_FLAGS = [
    "-Wall",
    "-Wextra",
    "-Werror",
    "-fvisibility=hidden",
    # Codec bytes must not depend on whether the compiler fuses a multiply and an add.
    "-ffp-contract=off",
]
