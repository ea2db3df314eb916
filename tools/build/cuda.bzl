"""cuda_library: one nvcc action per source, with no relocatable device code."""

load("@toolchain//:paths.bzl", "CUDA_PREFIX")
load(":flags.bzl", "CUDA_STANDARD", "HOST_FLAGS")

_ArchsInfo = provider("The architectures to compile for.", fields = ["gencode_flags"])

_NVCC_FLAGS = [
    CUDA_STANDARD,
    "-O3",
    "-DNDEBUG",
    "-Werror=all-warnings",
    "--expt-relaxed-constexpr",
    "--compress-mode=size",
    "--threads=2",
    "--compiler-bindir=" + CUDA_PREFIX + "/bin/x86_64-conda-linux-gnu-g++",
    "--compiler-options=" + ",".join(HOST_FLAGS + ["-fPIC"]),
]

# The kernels use nothing that these add to an older architecture. Making PTX takes 70% of nvcc's
# time, so they are assembled from its PTX.
_SAME_PTX_AS = {
    "sm_86": "80",
    "sm_87": "80",
    "sm_100a": "100",
    "sm_103a": "100",
    "sm_110": "100",
    "sm_120a": "100",
    "sm_121a": "100",
}

def _gencode_flag(arch):
    kind, _, version = arch.partition("_")
    if kind not in ["sm", "compute"] or not version.rstrip("af").isdigit():
        fail("--//tools:archs: '%s' is neither machine code (sm_90a) nor PTX (compute_90)" % arch)
    return "-gencode=arch=compute_%s,code=%s" % (_SAME_PTX_AS.get(arch, version), arch)

def _cuda_archs_flag_impl(ctx):
    if not ctx.build_setting_value:
        fail("--//tools:archs needs at least one architecture")
    return [_ArchsInfo(gencode_flags = [_gencode_flag(arch) for arch in ctx.build_setting_value])]

cuda_archs_flag = rule(_cuda_archs_flag_impl, build_setting = config.string_list(flag = True))

def add_preprocessor_args(args, context, local_defines):
    """Adds the defines and include paths of a CcInfo's compilation context to a command line."""
    args.add_all(depset(local_defines, transitive = [context.defines]), format_each = "-D%s")
    args.add_all(depset(transitive = [context.quote_includes, context.includes]), format_each = "-I%s")
    args.add_all(context.system_includes, before_each = "-isystem")

def _cuda_objects_impl(ctx):
    context = cc_common.merge_compilation_contexts(
        compilation_contexts = [dep[CcInfo].compilation_context for dep in ctx.attr.deps],
    )
    objects = []
    for src in ctx.files.srcs:
        output = ctx.actions.declare_file("_objs/%s/%s.pic.o" % (ctx.label.name, src.short_path))
        args = ctx.actions.args()
        args.add_all(_NVCC_FLAGS + ctx.attr._archs[_ArchsInfo].gencode_flags)
        add_preprocessor_args(args, context, ctx.attr.local_defines)

        # Or the names of anonymous namespaces depend on the checkout's path and on chance.
        args.add_all(["-Xcudafe=--orig_src_path_name=" + src.path, "-frandom-seed=" + src.path])
        args.add_all(ctx.attr.copts + ["-c", src, "-o", output])
        ctx.actions.run(
            executable = CUDA_PREFIX + "/bin/nvcc",
            arguments = [args],
            inputs = depset([src], transitive = [context.headers]),
            outputs = [output],
            use_default_shell_env = True,
            mnemonic = "CudaCompile",
            progress_message = "Compiling " + src.short_path,
        )
        objects.append(output)
    return [DefaultInfo(files = depset(objects))]

_cuda_objects = rule(
    _cuda_objects_impl,
    attrs = {
        "copts": attr.string_list(),
        "deps": attr.label_list(providers = [CcInfo]),
        "local_defines": attr.string_list(),
        "srcs": attr.label_list(allow_files = [".cu"]),
        "_archs": attr.label(default = "//tools:archs"),
    },
)

def cuda_library(name, srcs, hdrs = [], deps = [], copts = [], local_defines = [], **kwargs):
    """A cc_library whose sources nvcc compiles for the architectures of --//tools:archs.

    Args:
      name: The library's name.
      srcs: .cu files.
      hdrs: Headers, for these sources and for dependents.
      deps: C++ or CUDA libraries. The static CUDA runtime is added.
      copts: Extra nvcc flags.
      local_defines: Macros for these sources only.
      **kwargs: Attributes common to all rules, such as visibility, testonly and tags.
    """
    private = kwargs | {"visibility": ["//visibility:private"]}
    native.cc_library(
        name = name + "_headers",
        hdrs = hdrs,
        deps = deps + [Label("@toolchain//:cudart")],
        **private
    )
    _cuda_objects(
        name = name + "_objects",
        srcs = srcs,
        deps = [name + "_headers"],
        copts = copts,
        local_defines = local_defines,
        **private
    )
    native.cc_library(
        name = name,
        srcs = [name + "_objects"],
        deps = [name + "_headers"],
        linkstatic = True,
        **kwargs
    )
