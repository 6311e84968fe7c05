"""The compiler is the judge: an object that is called safe must be the same at both sizes."""

import subprocess

import pytest

from pagelab.build.compile.sharing.declarations import MARKER, reach_of_marker

HEADER = """
typedef struct Block { char data[SIZE]; } __attribute__((aligned(8))) Block;
typedef struct Holder { struct Inner { char data[SIZE]; } inner; } Holder;
typedef char Bytes[SIZE];
typedef Block *BlockPointer;
typedef int (*Reader) (Block *block);
struct Tagged { int counts[SIZE / 4]; };
extern Block shared_block;
extern void fill(Block *block);
static inline int size_of_block(void) { return sizeof(Block); }
static inline int twice(void) { return 2 * size_of_block(); }
#define TEXT(x) #x
#define TEXT_OF(x) TEXT(x)
#define PASTE(a, b) a##b
#define PASTE_VALUES(a, b) PASTE(a, b)
"""
SAFE = [
    "int f(void) { return 1; }",
    "const char *f(void) { return \"} Block; {\"; } char g(void) { return '}'; }",
    "int Blocks, my_Block; int f(void) { return Blocks + my_Block; }",
]
DEPENDENT = [
    "int f(void) { return SIZE; }",
    "int f(void) { return twice(); }",
    "int f(void) { return PASTE(tw, ice)(); }",
    "int f(void) { return sizeof(struct Inner); }",
    "int f(void) { return sizeof(struct Tagged); }",
    "int f(void) { return sizeof(Bytes); }",
    "int f(void) { return sizeof(shared_block); }",
    "int f(BlockPointer p) { return sizeof(*p); }",
    "const char *text = TEXT_OF(SIZE);",
    "int PASTE_VALUES(name_, SIZE) = 1;",
    "#if SIZE > 4096\nint large = 1;\n#endif",
    "enum { ROWS = SIZE / 8 }; int f(void) { return ROWS; }",
    "typedef struct { enum { ROWS = SIZE } rows; } T; int f(void) { return ROWS; }",
    "struct Made { char data[SIZE]; } made;",
    "typedef struct { char data[SIZE]; } First, Second; int f(void) { return sizeof(First); }",
    "extern char one[SIZE], two[SIZE]; int f(void) { return sizeof(one); }",
    "extern char (*pointer)[SIZE]; int f(void) { return sizeof(*pointer); }",
    "static inline __attribute__((used)) int kept(void) { return SIZE; }",
    "static int later(void); int f(void) { return later(); } static inline int later(void) { return SIZE; }",
    "typedef char Aligned __attribute__((aligned(SIZE))); int f(void) { return _Alignof(Aligned); }",
    "struct __attribute__((packed)) { char data[SIZE]; } unnamed;",
    "int *list = (int[]) {1, SIZE};",
]


def run_compiler(code, size, *options):
    command = ["cc", "-O2", "-w", f"-DSIZE={size}", *options, "-xc", "-", "-o", "-"]
    return subprocess.run(command, input=(HEADER + code + "\n").encode(), capture_output=True)


@pytest.mark.parametrize("code", SAFE + DEPENDENT)
def test_the_marker_reaches_whatever_the_size_changes(code):
    small, large = (run_compiler(code, size, "-S") for size in (4096, 8192))
    assert (small.returncode, large.returncode, small.stdout != large.stdout) == (0, 0, code in DEPENDENT)
    marked = run_compiler(code, MARKER, "-E", "-P")
    assert (marked.returncode != 0 or reach_of_marker(marked.stdout).is_code) == (code in DEPENDENT)
