"""Fetches a library's sources from the machine's Debian mirror, or else from the project."""

def _debian_urls(ctx):
    if not ctx.which("apt-get"):
        return []
    listing = ctx.execute(["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"])
    return {
        uri + "pool/main/" + ctx.attr.debian_path: None
        for uri in listing.stdout.splitlines()
        if uri.startswith("http") and uri.endswith("/debian/")
    }.keys()

def _source_archive_impl(ctx):
    urls = _debian_urls(ctx)
    if not (urls and ctx.download(urls, "source.tar.gz", ctx.attr.debian_sha256, allow_fail = True).success):
        ctx.download(ctx.attr.release_url, "source.tar.gz", ctx.attr.release_sha256)

    # The two archives name their top directory differently, and their BUILD files need rule sets.
    untar = ctx.execute(["tar", "-xzf", "source.tar.gz", "--no-same-owner", "--strip-components=1", "--exclude=BUILD*"])
    if untar.return_code:
        fail("cannot unpack the sources of %s: %s" % (ctx.name, untar.stderr))
    ctx.delete("source.tar.gz")
    ctx.symlink(ctx.attr.build_file, "BUILD.bazel")

source_archive = repository_rule(
    _source_archive_impl,
    attrs = {
        "build_file": attr.label(mandatory = True),
        "debian_path": attr.string(mandatory = True, doc = "The archive's path under pool/main."),
        "debian_sha256": attr.string(mandatory = True),
        "release_sha256": attr.string(mandatory = True),
        "release_url": attr.string(mandatory = True),
    },
)
