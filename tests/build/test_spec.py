import pytest

from pagelab.build.spec import Spec, parse_spec
from pagelab.errors import Refused


def test_a_comma_splits_only_before_a_known_key():
    spec = parse_spec("4k,cflags=-Wl,-z,now,set.search_path=a,b,name=x, y,pg=15")
    assert spec == Spec(
        pg="15", block_size=4096, cflags=("-Wl,-z,now",), settings={"search_path": "a,b"}, name="x, y"
    )
    assert parse_spec("pg=15,32k,assert") == Spec(pg="15", block_size=32768, assertions=True)


def test_later_texts_override_and_patches_add_up():
    spec = parse_spec("4k,patch=/a,set.work_mem=1MB", "8k,patch=/b,set.Work_Mem=2MB")
    assert (spec.block_size, spec.patches, spec.settings) == (8192, ("/a", "/b"), {"work_mem": "2MB"})


@pytest.mark.parametrize(
    "text",
    [
        "32k,wal-block=64k,segment=16GB,cpu=native",
        "stock=17,set.a.b=c,d",
        "stock=99",
        "build=meson,meson=-Dextra_lib_dirs=/a,/b --buildtype=release",
        "pg=99.1",
        "source=git@host:repo@main,patch=x",
    ],
)
def test_a_spec_reads_back_as_itself(text):
    assert parse_spec(str(parse_spec(text))) == parse_spec(text)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("8k,pach=fix.patch", 'Did you mean "patch"'),
        ("work_mem=1MB", "set.work_mem=1MB"),
        ("pg=14", "does not build release 14"),
        ("pg=master", "source=REPO@REV"),
        ("bindir=/usr/bin,block=4k", "ready-made"),
        ("configure=--with-blocksize=4", "Use block="),
        ("segment=5kB", "whole number of blocks"),
        ("cflags='-O3", "unclosed quote"),
        ("patch=", "no value"),
        ("build=cmake", "build=autoconf or build=meson"),
        ("meson=-Dblocksize=4", "Use block="),
        ("meson=llvm", "-Dllvm=enabled"),
        ("build=meson,configure=--with-pam", "both build systems"),
    ],
)
def test_bad_specs_say_what_to_do(text, said):
    with pytest.raises(Refused, match=said):
        parse_spec(text)
