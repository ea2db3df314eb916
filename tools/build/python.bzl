"""pytest_test: a py_test that runs its sources under pytest."""

_MAIN = Label("//tools/build:pytest_main.py")

def pytest_test(name, srcs, args = [], **kwargs):
    """Runs pytest on srcs. Helpers and conftest.py go in deps; other attributes are py_test's."""
    native.py_test(
        name = name,
        srcs = srcs + [_MAIN],
        main = _MAIN,
        args = args + ["$(rootpath %s)" % src for src in srcs],
        **kwargs
    )
