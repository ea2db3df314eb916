"""Compiler flags shared by GCC and nvcc's host pass."""

C_STANDARD = "-std=c23"
CXX_STANDARD = "-std=c++23"

# The newest that nvcc has. Headers that .cu files include must keep to it.
CUDA_STANDARD = "-std=c++20"

HOST_FLAGS = [
    "-Wall",
    "-Wextra",
    "-Werror",
    "-fvisibility=hidden",
    # Codec bytes must not depend on whether the compiler fuses a multiply and an add.
    "-ffp-contract=off",
]
