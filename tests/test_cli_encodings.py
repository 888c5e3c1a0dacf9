"""Prompts that are not UTF-8 text, wherever a command reads them."""

import bz2
import gzip
import io
import lzma
import os
import tarfile
import zipfile

import pytest

TEXT = '{"prompt": "Привет"}\r\n"上海"\n' * 3


def zipped(data):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("in.jsonl", data)
    return file.getvalue()


FILES = {
    f"{encoding}, {label}": ((start + TEXT).encode(encoding), encoding[:6].upper())
    for encoding in ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
    for label, start in {"mark": "\ufeff", "no mark": "", "blank line": "\n"}.items()
} | {
    "gzip": (gzip.compress(TEXT.encode(), mtime=0x01020304), "gzip"),
    "bzip2": (bz2.compress(TEXT.encode()), "compressed"),
    "xz": (lzma.compress(TEXT.encode()), "compressed"),
    "zip": (zipped(TEXT), "compressed"),
    "tar": (tarfile.TarInfo("in.jsonl").tobuf() + TEXT.encode(), "binary"),
}


@pytest.mark.parametrize("kind", FILES)
def test_one_line_names_the_cause_before_the_model_loads(forerun, tmp_path, kind):
    data, cause = FILES[kind]
    (source := tmp_path / "in.jsonl").write_bytes(data)
    (target := tmp_path / "out.jsonl").write_text("earlier\n")
    read, write = os.pipe()
    os.write(write, data)
    os.close(write)
    with open(read):
        for command, *arguments in [
            ["generate", "--input", source, "--output", target],
            ["generate", "--input", f"/dev/fd/{read}", "--output", target],
            ["generate"],
            ["generate", "--raw"],
            ["bench", "--prompts", source],
            ["train-head", "--output", tmp_path / "head", "--prompts", source],
            ["train-head", "--output", tmp_path / "head", "--held-out", source],
        ]:
            status, out, [line] = forerun(command, "/absent/model", *arguments, stdin=data)
            assert (status, out) == (1, "") and cause in line, arguments
    assert target.read_text() == "earlier\n"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_a_piped_chat(forerun, tiny, encoding):
    ran = forerun("chat", tiny, stdin="one\ntwo\n".encode(encoding))
    assert ran == (1, "", ["error: stdin looks like UTF-16; save it as UTF-8"])


@pytest.mark.parametrize("bad", [b'{"prompt": "a\0"}', b'"caf\xe9"', b"\xe9t\xe9", b"a title"])
def test_a_bad_first_row_is_still_only_a_row(forerun, tiny, jsonl, bad):
    ran = forerun("generate", tiny, "--input", jsonl(bad, "a"), "--max-tokens", 1)
    assert ["error" in row for row in ran.rows] == [True, False]
