"""Exposes the environment that tools/bazel installed as a Bazel repository."""

_LINKS = {
    "cli11/CLI": "include/CLI",
    "cuda/include": "cuda/targets/x86_64-linux/include",
    "cuda/libcudart_static.a": "cuda/targets/x86_64-linux/lib/libcudart_static.a",
    "json/nlohmann": "include/nlohmann",
}

_PATHS = '''\
PREFIX = "{prefix}"
GCC_PREFIX = PREFIX + "/bin/x86_64-conda-linux-gnu-"
CUDA_PREFIX = PREFIX + "/cuda"
'''

def _toolchain_repository_impl(ctx):
    prefix = ctx.getenv("KVFOLD_TOOLCHAIN")
    if not prefix:
        fail("this Bazel did not hand over to tools/bazel: run tools/bazel in its place")
    for link, target in _LINKS.items():
        ctx.symlink(prefix + "/" + target, link)

    # Clang's CUDA wrapper includes this cuRAND header unconditionally.
    ctx.file("clang_cuda/curand_mtgp32_kernel.h")
    ctx.file("paths.bzl", _PATHS.format(prefix = prefix))
    ctx.symlink(Label("//third_party:toolchain.BUILD"), "BUILD.bazel")

toolchain_repository = repository_rule(_toolchain_repository_impl)
