import os
import subprocess
import sys


def test_it_says_how_the_file_was_read_and_takes_the_options_that_errors_name(cli, tmp_path):
    file = tmp_path / "edges.csv"
    file.write_text("parent,child\nAll,Cats\nAll,Dogs\nCats,Pets\nDogs,Pets\n")
    error = cli("taxonomy", file, fails=True)
    assert "'Pets'" in error
    assert "--keep-parent" in error
    out = cli("taxonomy", file, "--keep-parent", "last")
    assert "Kind edges" in out
    assert out.index("Dogs") < out.index("Pets")


def test_each_part_of_the_description_can_be_set(cli, tmp_path):
    file = tmp_path / "odd.txt"
    file.write_bytes("draft\nw!x!y!z\nŁąka!k1!!a\nLas!k2!!b\nDąb!k3!k2!c\nend\n".encode("iso8859-2"))
    flags = "--encoding iso8859-2 --delimiter ! --header 2 --skip 6 --code x --parent 3 --title w"
    out = cli("taxonomy", file, *flags.split())
    assert "text, encoding iso8859-2, delimiter '!', header on line 2, skip 1, 6.\n" in out
    assert "Kind parents: nested by parent 'y', code 'x', title 'w'.\n" in out
    assert "Łąka [k1]" in out
    assert "Las [k2]\n    Dąb [k3]" in out


def test_an_escape_sequence_is_shown_as_text(cli, tmp_path):
    (tmp_path / "paths.txt").write_text("a > \x1b[2Jb\na > c\n")
    out = cli("taxonomy", tmp_path / "paths.txt")
    assert r"\x1b[2Jb" in out
    assert "\x1b" not in out


def test_a_closed_pipe_is_no_error(tmp_path):
    (tmp_path / "paths.txt").write_text("a > b\na > c\n")
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "hierloss", "taxonomy", tmp_path / "paths.txt"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, "")
