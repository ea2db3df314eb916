"""pytest_test: a py_test that runs its sources under pytest."""

_MAIN = Label("//tools/build:pytest_main.py")

# Where Hugging Face's client and pip find their caches, their settings and the network.
_HUB_VARIABLES = [
    "CURL_CA_BUNDLE",
    "HF_ENDPOINT",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_HUB_DISABLE_XET",
    "HF_HUB_DOWNLOAD_TIMEOUT",
    "HF_HUB_ETAG_TIMEOUT",
    "HF_HUB_OFFLINE",
    "HOME",
    "HTTPS_PROXY",
    "NO_PROXY",
    "PIP_CERT",
    "PIP_INDEX_URL",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
    "https_proxy",
    "no_proxy",
]

def pytest_test(name, srcs, args = [], deps = [], tags = [], torch = False, hub = False, **kwargs):
    """Runs pytest on srcs.

    Args:
      name: The test's name.
      srcs: Test files.
      args: More arguments for pytest.
      deps: Libraries, helpers and conftest.py.
      tags: As for py_test.
      torch: Whether it can import torch and the rest of tools/python_packages/requirements.txt.
      hub: Whether it downloads models or packages. It then runs unsandboxed, with the user's caches.
      **kwargs: py_test's other attributes.
    """
    native.py_test(
        name = name,
        srcs = srcs + [_MAIN],
        main = _MAIN,
        args = args + ["$(rootpath %s)" % src for src in srcs],
        deps = deps + (["@python_packages"] if torch else []),
        tags = tags + (["no-sandbox", "requires-network"] if hub else []),
        env_inherit = _HUB_VARIABLES if hub else [],
        **kwargs
    )
