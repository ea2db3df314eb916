"""clang-tidy as an aspect over C++ and CUDA sources. It compiles nothing."""

load("@toolchain//:paths.bzl", "PREFIX")
load(":cuda.bzl", "add_preprocessor_args")
load(":flags.bzl", "CXX_STANDARD")

_CLANG_FLAGS = [
    CXX_STANDARD,
    "--target=x86_64-conda-linux-gnu",
    "--gcc-toolchain=" + PREFIX,
    "--sysroot=" + PREFIX + "/x86_64-conda-linux-gnu/sysroot",
]

_LANGUAGE_FLAGS = {
    # Highway code is checked once, as AVX2, and not for each of its targets.
    "cc": ["-march=skylake", "-DHWY_COMPILE_ONLY_STATIC"],
    "cu": [
        "-xcuda",
        "--cuda-host-only",
        "--cuda-gpu-arch=sm_90a",
        "--cuda-path=" + PREFIX + "/targets/x86_64-linux",
        "-nocudalib",
        "-Wno-unknown-cuda-version",
    ],
}

def _clang_tidy_impl(target, ctx):
    attrs = ctx.rule.attr
    sources = [
        src
        for src in getattr(ctx.rule.files, "srcs", [])
        if src.extension in _LANGUAGE_FLAGS and src.is_source
    ]
    if target.label.workspace_name or not sources:
        return []
    libraries = [target] + getattr(attrs, "deps", []) + getattr(attrs, "implementation_deps", [])
    contexts = [library[CcInfo].compilation_context for library in libraries if CcInfo in library]
    if not contexts:
        return []  # A filegroup or the like: it lists sources without compiling them.
    context = cc_common.merge_compilation_contexts(compilation_contexts = contexts)

    stamps = []
    for src in sources:
        stamp = ctx.actions.declare_file("_tidy/%s/%s.ok" % (target.label.name, src.short_path))
        args = ctx.actions.args()
        args.add_all([stamp, PREFIX + "/bin/clang-tidy", "--quiet", "--config-file", ctx.file._config])
        args.add_all([src, "--"] + _CLANG_FLAGS + _LANGUAGE_FLAGS[src.extension])
        args.add("-isystem", ctx.file._curand_header.dirname)
        add_preprocessor_args(args, context, attrs.local_defines)
        ctx.actions.run_shell(
            command = '"${@:2}" && touch "$1"',
            arguments = [args],
            inputs = depset([src, ctx.file._config, ctx.file._curand_header], transitive = [context.headers]),
            outputs = [stamp],
            mnemonic = "ClangTidy",
            progress_message = "Running clang-tidy on " + src.short_path,
        )
        stamps.append(stamp)
    return [OutputGroupInfo(clang_tidy = depset(stamps))]

clang_tidy = aspect(
    _clang_tidy_impl,
    attrs = {
        "_config": attr.label(default = "//:.clang-tidy", allow_single_file = True),
        "_curand_header": attr.label(
            default = "@toolchain//:clang_cuda/curand_mtgp32_kernel.h",
            allow_single_file = True,
        ),
    },
)
