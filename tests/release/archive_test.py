"""The release archive, unpacked and used away from the checkout."""

import re
import shutil
import tarfile
from pathlib import Path

import cmake
import pkgconf
import pytest

from tests.release.programs import GCC_PREFIX, assert_needs_only_glibc_2_28, dynamic_entries, run

(ARCHIVE,) = Path("archive").iterdir()
VERSION = ARCHIVE.name.split("-")[1]
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    shutil.unpack_archive(ARCHIVE, folder, filter="data")
    return folder / f"kvfold-{VERSION}"


@pytest.fixture
def project(tmp_path):
    return shutil.copytree("examples/c", tmp_path / "project")


def test_no_time_or_owner_is_recorded():
    assert ARCHIVE.read_bytes()[4:8] == bytes(4)  # gzip's time
    with tarfile.open(ARCHIVE) as archive:
        assert {(entry.mtime, entry.uid, entry.uname) for entry in archive} == {(0, 0, "")}


def test_the_binaries_need_only_glibc(prefix):
    assert_needs_only_glibc_2_28(prefix / "lib/libkvfold.so")
    assert_needs_only_glibc_2_28(prefix / "bin/kvfold")
    assert "turboquant_k8v4" in run(prefix / "bin/kvfold", "formats")


def test_the_library_exports_exactly_what_the_header_declares(prefix):
    library = prefix / "lib/libkvfold.so"
    assert dynamic_entries(library, "SONAME") == [library.resolve().name] == ["libkvfold.so.0"]
    header = (prefix / "include/kvfold/kvfold.h").read_text()
    declared = re.findall(r"^(?!static)\w[\w *]* (kvfold_\w+)\(", header, re.MULTILINE)
    exported = run(GCC_PREFIX + "nm", "--dynamic", "--defined-only", "--just-symbols", library)
    assert sorted(exported.split()) == sorted(declared)


@pytest.mark.parametrize("standard", ["c99", "c23", "c++11", "c++23"])
def test_the_header_compiles_alone(prefix, standard):
    language = ["-x", standard[:-2], f"-std={standard}"]
    run(GCC_PREFIX + "gcc", *language, *STRICT, "-fsyntax-only", prefix / "include/kvfold/kvfold.h")


def test_a_c_program_builds_through_pkg_config(prefix, project):
    def pkg_config(*options):
        folder = str(prefix / "lib/pkgconfig")
        return run(pkgconf.get_executable(), *options, "kvfold", PKG_CONFIG_PATH=folder).split()

    assert pkg_config("--modversion") == [VERSION]
    flags = pkg_config("--cflags", "--libs")
    run(GCC_PREFIX + "gcc", "-std=c23", *STRICT, "decode_step.c", *flags, cwd=project)
    output = run(project / "a.out", LD_LIBRARY_PATH=str(prefix / "lib"))
    assert output.startswith(f"kvfold {VERSION}: 2.000")


def test_c_and_cpp_programs_build_through_cmake(prefix, project):
    tool = Path(cmake.CMAKE_BIN_DIR, "cmake")
    ninja = Path(cmake.__file__).parents[4] / "bin/ninja"
    compilers = {"CC": GCC_PREFIX + "gcc", "CXX": GCC_PREFIX + "g++"}
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", "-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}"]
    # The toolchain's libstdc++ may be newer than the system's.
    run(tool, "-Bbuild", *options, cwd=project, LDFLAGS="-static-libstdc++", **compilers)
    run(tool, "--build", "build", cwd=project)
    assert ": 2.000" in run(project / "build/decode_step")
    assert "3.14 is 3.25" in run(project / "build/round_trip")
