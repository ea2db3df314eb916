"""release: a folder that holds the wheel or the archive, whose name has the version in it."""

load("@toolchain//:paths.bzl", "GCC_PREFIX")

def _stripped(ctx, binary):
    output = ctx.actions.declare_file("_stripped/%s/%s" % (ctx.label.name, binary.short_path))
    ctx.actions.run(
        executable = GCC_PREFIX + "strip",
        arguments = ["-o", output.path, binary.path],
        inputs = [binary],
        outputs = [output],
        mnemonic = "Strip",
    )
    return output

def _only_file(target):
    return target.files.to_list()[0]

def _release_impl(ctx):
    contents = {path: _only_file(target) for target, path in ctx.attr.files.items()}
    for target, path in ctx.attr.binaries.items():
        contents[path] = _stripped(ctx, _only_file(target))
    runfiles = depset(transitive = [library.default_runfiles.files for library in ctx.attr.python])
    for file in runfiles.to_list():
        if not file.short_path.startswith("python/"):
            fail("%s is outside python/: the package's libraries must not depend on it" % file.short_path)
        path = file.short_path.removeprefix("python/")
        contents[path] = _stripped(ctx, file) if file.extension == "so" else file

    folder = ctx.actions.declare_directory(ctx.label.name)
    ctx.actions.run(
        executable = ctx.executable._pack,
        arguments = [ctx.attr.kind, ctx.file._header.path, folder.path] +
                    ["%s=%s" % (path, file.path) for path, file in contents.items()],
        inputs = contents.values() + [ctx.file._header],
        outputs = [folder],
        mnemonic = "Pack",
    )
    return [DefaultInfo(files = depset([folder]))]

release = rule(
    _release_impl,
    attrs = {
        "binaries": attr.label_keyed_string_dict(allow_files = True, doc = "As files, but stripped."),
        "files": attr.label_keyed_string_dict(allow_files = True, doc = "Each with its path inside."),
        "kind": attr.string(values = ["archive", "wheel"], mandatory = True),
        "python": attr.label_list(doc = "Libraries under python/, with their data."),
        "_header": attr.label(default = "//include/kvfold:kvfold.h", allow_single_file = True),
        "_pack": attr.label(default = ":pack", executable = True, cfg = "exec"),
    },
)
