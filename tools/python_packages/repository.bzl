"""Exposes the packages of requirements.txt as one py_library, with none of their files in runfiles."""

# Python imports a module of this name at start-up, in a test's subprocesses too.
_SITECUSTOMIZE = '''\
import ctypes
import site
import sys

# Or torch loads the system's, which can be too old for the toolchain's sqlite3.
ctypes.CDLL(sys.base_prefix + "/lib/libstdc++.so.6")

# Ahead of the toolchain's packages, whose NumPy is another version.
sys.path.insert(sys.path.index(site.getsitepackages()[0]), "{packages}")
site.addsitedir("{packages}")
'''

_BUILD = '''\
py_library(
    name = "python_packages",
    srcs = ["sitecustomize.py"],
    imports = ["."],
    visibility = ["//visibility:public"],
)
'''

def _output(ctx, command):
    result = ctx.execute(command, timeout = 3600)
    if result.return_code:
        fail("cannot install the Python tests' packages: " + result.stderr)
    return result.stdout.strip()

def _python_packages_repository_impl(ctx):
    ctx.getenv("KVFOLD_TOOLCHAIN")
    ctx.watch(Label(":requirements.txt"))
    ctx.report_progress("Installing torch, transformers and vLLM")
    prefix = _output(ctx, [Label(":install")])
    ctx.watch(prefix + "/.complete")
    packages = _output(ctx, [prefix + "/bin/python", "-I", "-c", "import site; print(site.getsitepackages()[0])"])
    ctx.file("sitecustomize.py", _SITECUSTOMIZE.format(packages = packages))
    ctx.file("BUILD.bazel", _BUILD)

python_packages_repository = repository_rule(_python_packages_repository_impl)
