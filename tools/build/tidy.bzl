"""clang-tidy as an aspect over C, C++ and CUDA sources. It builds none of them."""

load("@toolchain//:paths.bzl", "CUDA_PREFIX", "PREFIX")
load(":cuda.bzl", "add_preprocessor_args")
load(":flags.bzl", "CUDA_STANDARD", "CXX_STANDARD", "C_STANDARD")

_CLANG_FLAGS = [
    "--target=x86_64-conda-linux-gnu",
    "--gcc-toolchain=" + PREFIX,
    "--sysroot=" + PREFIX + "/x86_64-conda-linux-gnu/sysroot",
]

_LANGUAGE_FLAGS = {
    "c": [C_STANDARD],
    # Highway code is checked once, as AVX2, and not for each of its targets.
    "cc": [CXX_STANDARD, "-march=skylake", "-DHWY_COMPILE_ONLY_STATIC"],
    "cu": [
        CUDA_STANDARD,
        "--gcc-toolchain=" + CUDA_PREFIX,
        "-xcuda",
        "--cuda-host-only",
        "--cuda-gpu-arch=sm_90a",
        "--cuda-path=" + CUDA_PREFIX + "/targets/x86_64-linux",
        "-nocudalib",
        "-Wno-unknown-cuda-version",
    ],
}

# A precompiled header records its inputs' full paths, and each sandbox has another.
_ENVIRONMENT = {"PWD": "/proc/self/cwd"}

def _merged_context(libraries):
    return cc_common.merge_compilation_contexts(
        compilation_contexts = [library[CcInfo].compilation_context for library in libraries],
    )

def _tidy_prelude_impl(ctx):
    context = _merged_context(ctx.attr.deps)
    output = ctx.actions.declare_file(ctx.label.name + ".pch")
    args = ctx.actions.args()
    args.add_all(_CLANG_FLAGS + _LANGUAGE_FLAGS["cc"])
    add_preprocessor_args(args, context, [])
    args.add_all(["-fpch-instantiate-templates", "-Xclang", "-fno-pch-timestamp"])
    args.add_all(["-xc++-header", ctx.file.header, "-o", output])
    inputs = depset([ctx.file.header], transitive = [context.headers])
    ctx.actions.run(
        executable = PREFIX + "/bin/clang-22",
        arguments = [args],
        env = _ENVIRONMENT,
        inputs = inputs,
        outputs = [output],
        mnemonic = "TidyPrelude",
    )
    return [DefaultInfo(files = depset([output])), OutputGroupInfo(inputs = inputs)]

tidy_prelude = rule(
    _tidy_prelude_impl,
    attrs = {
        "deps": attr.label_list(providers = [CcInfo]),
        "header": attr.label(allow_single_file = True),
    },
)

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
    libraries = [library for library in libraries if CcInfo in library]
    if not libraries:
        return []  # A filegroup or the like: it lists sources without compiling them.
    context = _merged_context(libraries)

    stamps = []
    for src in sources:
        stamp = ctx.actions.declare_file("_tidy/%s/%s.ok" % (target.label.name, src.short_path))
        args = ctx.actions.args()
        args.add_all([stamp, PREFIX + "/bin/clang-tidy", "--quiet", "--config-file", ctx.file._config])
        args.add_all([src, "--"] + _CLANG_FLAGS + _LANGUAGE_FLAGS[src.extension])
        args.add("-isystem", ctx.file._curand_header.dirname)
        add_preprocessor_args(args, context, attrs.local_defines)
        inputs = [context.headers]
        if src.extension == "cc":
            args.add("-include-pch", ctx.file._prelude)
            inputs += [ctx.attr._prelude.files, ctx.attr._prelude[OutputGroupInfo].inputs]
        ctx.actions.run_shell(
            command = '"${@:2}" && touch "$1"',
            arguments = [args],
            inputs = depset([src, ctx.file._config, ctx.file._curand_header], transitive = inputs),
            env = _ENVIRONMENT,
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
        "_prelude": attr.label(default = ":tidy_prelude", allow_single_file = True),
    },
)
