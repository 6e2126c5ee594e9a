def test_it_says_how_the_file_was_read_and_takes_the_options_that_errors_name(cli, tmp_path):
    file = tmp_path / "edges.csv"
    file.write_text("parent,child\nAll,Cats\nAll,Dogs\nCats,Pets\nDogs,Pets\n")
    error = cli("taxonomy", file, fails=True)
    assert "'Pets'" in error
    assert "--keep-parent" in error
    out = cli("taxonomy", file, "--keep-parent", "last")
    assert "kind edges" in out
    assert out.index("Dogs") < out.index("Pets")
