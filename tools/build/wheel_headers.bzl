"""Takes a library's C++ headers from its Python wheel, through the machine's pip settings."""

def _wheel_headers_impl(ctx):
    ctx.file("requirement.txt", "%s --hash=sha256:%s\n" % (ctx.attr.requirement, ctx.attr.sha256))
    python = ctx.getenv("KVFOLD_TOOLCHAIN") + "/bin/python"
    install = ctx.execute([python, "-I", "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"] +
                          ["--only-binary=:all:", "--require-hashes", "--target=.", "-r", "requirement.txt"])
    if install.return_code:
        fail("cannot install %s: %s" % (ctx.attr.requirement, install.stderr))
    ctx.file("BUILD.bazel", _BUILD.format(include = ctx.attr.include))

_BUILD = """\
cc_library(
    name = "headers",
    hdrs = glob(["{include}/**"]),
    includes = ["{include}"],
    visibility = ["//visibility:public"],
)
"""

wheel_headers = repository_rule(
    _wheel_headers_impl,
    attrs = {
        "include": attr.string(mandatory = True, doc = "The headers' folder within the wheel."),
        "requirement": attr.string(mandatory = True),
        "sha256": attr.string(mandatory = True),
    },
)
