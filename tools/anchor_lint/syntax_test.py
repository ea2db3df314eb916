import pytest

from tools.anchor_lint.syntax import parse


def words(path, text):
    return [token.text for token in parse(path, text.encode()).tokens]


@pytest.mark.parametrize(
    ("path", "text", "symbol", "lines"),
    [
        ("a.h", "namespace n {\nstruct S {\n  void F() const;\n};\n}", "S::F", "3-3"),
        ("a.cc", "int S::F(int x) {\n  return x;\n}", "S::F", "1-3"),
        ("a.h", "int a;\nINLINE float Half(float x) {\n  return x / 2;\n}", "Half", "2-4"),
        ("a.h", "int a;\nINLINE Pair Half(float x) {\n  return {x, x};\n}", "Half", "2-4"),
        ("a.cu", "template <int N>\n__global__ void Fill(int* p) {}", "Fill", "1-2"),
        ("a.c", "typedef struct {\n  int d;\n} block;", "block", "1-3"),
        ("a.c", "static const float kTable[2] = {\n  1, 2};", "kTable", "1-2"),
        ("a.h", "#define TWICE(x) \\\n  (2 * x)\nint a;", "TWICE", "1-2"),
        ("a.cc", "TEST_P(Suite, Works) {\n}", "Suite.Works", "1-2"),
        ("a.py", "class C:\n    @property\n    def f(self):\n        pass", "C.f", "2-4"),
        ("a.py", "TABLE: dict = {\n    1: 2,\n}", "TABLE", "1-3"),
    ],
)
def test_finds_definitions(path, text, symbol, lines):
    assert [str(found.lines) for found in parse(path, text.encode()).find(symbol)] == [lines]


@pytest.mark.parametrize(
    ("path", "before", "after"),
    [
        ("a.cc", "int f(int x){return x;}", "// Why.\nint f(int x) {\n  return x; /* So. */\n}"),
        ("a.h", "#define A(x) x+1\n", "#define A(x) \\\n  x + 1  // Why.\n"),
        ("a.py", "def f():\n    return 1", 'def f():\n  """Why."""\n\n  return 1  # So.'),
    ],
)
def test_comments_and_spacing_are_not_tokens(path, before, after):
    assert words(path, before) == words(path, after)


@pytest.mark.parametrize(
    ("path", "before", "after"),
    [
        ("a.cc", 'auto s = "a b\\n";', 'auto s = "a  b\\n";'),
        ("a.h", '#define URL "a//b"\n', '#define URL "a//c"\n'),
        ("a.py", "if a:\n    b()\n    c()", "if a:\n    b()\nc()"),
    ],
)
def test_strings_and_indentation_are(path, before, after):
    assert words(path, before) != words(path, after)
