"""Text files as people save them."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jbayes as jb
from jbayes.data.formats.dialect import _sniff_delimiter

CLEAN = "length,mass,kind\n1.5,20.25,007\n2.5,-22,007\n2,2.1e1,007\n7.25,30,Yes\n8,35.5,Yes\n9.5,31,Yes\n"
BODY = CLEAN.split("\n", 1)[1]
MEANS = [[2, 19.25 / 3], [8.25, 96.5 / 3]]
SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned": "".join(f"  {line.replace(',', '    ')} \n" for line in CLEAN.splitlines()),
    "spaces after commas": CLEAN.replace(",", ", "),
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "carriage returns": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "title": "Fish, spring survey\n\n" + CLEAN,
    "padded title": "Fish,,\n,,\n" + CLEAN,
    "empty rows": "\n" + CLEAN.replace("\n7.25", "\n\n,,\n  \n7.25") + "\n\n",
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "index column": "," + "".join(f"{row - 1 if row else ''},{line}\n" for row, line in enumerate(CLEAN.split()))[1:],
    "write.table": CLEAN.replace(",", " ").split("\n")[0]
    + "".join(f'\n"{row}" {line.replace(",", " ")}' for row, line in enumerate(BODY.split(), 1)),
    "a comma after the header": CLEAN.replace("\n", ",\n", 1),
    "commas after the rows": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "single quotes": CLEAN.replace("007", "'007'").replace("Yes", "'Yes'"),
    "comments": "% one, two\n;;; three\n" + CLEAN,
    "other case": CLEAN.replace("kind", " Kind "),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_clean_result(cli, form):
    Path("da[t]a*.csv").write_bytes(SAVED[form].encode())
    cli("fit", "da[t]a*.csv", "--label", "kind", "--density", "qda", "-o", "model")
    model = jb.load("model")
    assert (model.classes, model.features) == (("007", "Yes"), ("length", "mass"))
    assert_allclose(model.density.means, MEANS)


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", BODY.encode(), []),
        ("a.csv", BODY.replace("\n", ",\n").encode(), []),
        ("a.csv", BODY.replace(",", ";").replace(".", ",").encode(), []),
        ("a.csv", ("# fish\n% caught, weighed\n" + BODY).encode(), []),
        ("a.csv", ("length,mass\n" + BODY).encode(), []),
        ("a.csv", ("400,410,kind\n" + BODY * 3).encode(), []),
        ("a.csv.gz", gzip.compress(CLEAN.encode(), mtime=0), []),
        ("a.csv", CLEAN.encode("utf-16"), ["--encoding", "utf-16"]),
        ("a.csv", ("400,mass,kind\n" + BODY).encode(), ["--header"]),
    ],
    ids=[
        "no header",
        "trailing commas",
        "decimal commas",
        "comments",
        "no label name",
        "wavelengths",
        "gzip",
        "utf-16",
        "numbers as names",
    ],
)
def test_label_by_position(cli, name, content, options):
    Path(name).write_bytes(content)
    cli("fit", name, "--label", -1, "--density", "qda", "-o", "model", *options)
    assert_allclose(jb.load("model").density.means, MEANS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "1,2\n", "line 8 has 2 cell"),
        (CLEAN.replace("2.5,", "2.5,3,"), "line 3 has 4 cell"),
        ((CLEAN + "1,2\n").replace(",", " "), "line 8 has 2 cell"),
        *(((CLEAN + row).replace(",", " "), "line 8 has 2 cell") for row in ("1,,Yes\n", ",2,Yes\n", "1,2,")),
        ("Title\n" + CLEAN.replace("35.5", "heavy"), "line 7, column 'mass': 'heavy' is not a number"),
        (CLEAN.replace("20.25,007", '20.25,"007'), "line 2 has a misplaced quote"),
        *((CLEAN + '1,2,"Ye' + end, "line 8 has a misplaced quote") for end in ("", "\n")),
        ("a;b;kind\n1,234;2;x\n5,678;3;y\n", "'1,234' could mark decimals or thousands"),
        ("a;b;kind\n1,5;2;x\n1.234;3;y\n", "line 3, column 'a': '1.234'"),
        (BODY.replace("1.5", "oops"), "--header or --no-header"),
        (CLEAN.replace("Yes", "Sí").encode("cp1252"), "--encoding"),
        *(
            (CLEAN + "31.25,115.5," + end, "last row, 'Total', holds the totals")
            for end in ("Total", '"Total"\r\n', "Total\u00a0\n", "Total\n\n,,\n")
        ),
        ("a,b,kind\n1.680,2,x\n818,3,y\n950,1,y\n", "'1.680' could mark decimals or thousands"),
        ("a,b\n1.5,2,0\n2.5,3,1\n", "one name too few"),
        ("", "empty"),
        ("length,mass,kind\n", "no rows"),
    ],
)
def test_a_message_names_the_cause(cli, content, message):
    Path("a.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert message in cli("fit", "a.csv", "--label", -1, "-o", "model", status=2).err
    assert not Path("model").exists()


@pytest.mark.parametrize("shown", ["1,234.5", "1\u00a0234", "$12", "12%", "(0.5)", "\u22123"])
def test_formatted_numbers_do_not_become_categories(cli, shown):
    Path("a.csv").write_text("x\tkind\n" + f"{shown}\ta\n{shown}\tb\n7\ta\n", encoding="utf-8")
    fit = "fit", "a.csv", "--label", "kind", "--density", "naive", "-o", "model"
    assert "line 2, column 'x'" in cli(*fit, status=2).err
    cli(*fit, "--categorical", "x")


@pytest.mark.parametrize(("delimiter", "mark"), [(" ", "."), ("  \t", "."), (";", ","), ("; ", ",")])
def test_segments_of_aligned_text_and_decimal_commas_give_every_row(delimiter, mark, small_batches):
    x, y = np.random.default_rng(0).normal(size=(2000, 2)).round(4), np.arange(2000) % 2
    lines = [f"{a}~{b}~{label}" for (a, b), label in zip(x, y, strict=True)]
    lines[700], lines[1500], x[700, 1] = f"{x[700, 0]}~-9.5~0", lines[1500] + "\n", np.nan
    Path("a.txt").write_text("\n".join(["a~b~y", *lines]).replace("~", delimiter).replace(".", mark))
    found = jb.summarize_files("a.txt", "y", "naive", missing=[f"-9{mark}5"]).moments
    assert found.feature_counts.tolist() == [[1000, 999], [1000, 1000]]
    assert_allclose(found.means, [np.nanmean(x[y == label], 0) for label in (0, 1)])


def test_a_class_may_be_called_total(cli):
    Path("a.csv").write_text(CLEAN + "3,25,Total\n")
    assert "Total" in cli("fit", "a.csv", "--label", "kind", "-o", "model", "--json").json["classes"]


def test_late_surprises_are_not_misread(cli):
    many = "x,kind\n" + "1,1\n3,1\n5,2\n7,2\n" * 300_000
    Path("a.csv").write_text(many + "1.7,03\n1.9,03\n")
    cli("fit", "a.csv", "--label", "kind", "--density", "qda", "-o", "model")
    model = jb.load("model")
    assert model.classes == ("03", "1", "2")
    assert_allclose(model.density.means, [[1.8], [2], [6]])
    Path("a.csv").write_text(many + "oops,1\n")
    assert "line 1200002" in cli("score", "model", "a.csv", "-o", "out.csv", status=2).err
    assert sorted(path.name for path in Path().iterdir()) == ["a.csv", "model"]


def test_missing_cells_keep_their_rows_and_empty_lines_are_counted(cli):
    Path("a.csv").write_text(CLEAN)
    Path("b.csv").write_text("length,mass\n#N/A,?\n\n,\nNA,\n2,3\n,\n")
    cli("fit", "a.csv", "--label", "kind", "-o", "model")
    done = cli("score", "model", "b.csv", "-o", "out.csv", "--outputs", "label", "--json")
    assert done.json["n"] == 4
    assert "skipped 2 empty" in done.err
    assert np.loadtxt("out.csv", str, quotechar='"', ndmin=1).tolist()[-1] == "007"


@pytest.mark.parametrize(
    "content",
    [
        "# " + CLEAN,
        "# " + CLEAN.replace(",", " "),
        "# Fish, by us, in spring\n" + CLEAN,
        '"length", "mass", "kind"\n' + BODY,
    ],
    ids=["savetxt", "savetxt with spaces", "comment", "quotes after spaces"],
)
def test_marked_headers(cli, content):
    Path("a.csv").write_text(content)
    cli("fit", "a.csv", "--label", -1, "--density", "qda", "-o", "model")
    assert jb.load("model").features == ("length", "mass")
    assert_allclose(jb.load("model").density.means, MEANS)


@pytest.mark.parametrize("header", ["", "cap,stalk,kind\n"])
def test_a_file_of_words_loses_no_row(cli, header):
    Path("a.csv").write_text(header + "a,c,p\nb,d,e\na,d,p\n" * 20)
    assert sum(cli("fit", "a.csv", "--label", -1, "--density", "naive", "-o", "model", "--json").json["counts"]) == 60
    assert cli("score", "model", "a.csv", "-o", "out.csv", "--json").json["n"] == 60


def test_numbers_as_names(cli):
    Path("a.csv").write_text("400,500,kind\n" + BODY)
    Path("b.csv").write_text("500,400\n20,2\n")
    Path("c.csv").write_text("0,1,2\n" + BODY.replace("Yes", "8"))
    cli("fit", "a.csv", "--label", "kind", "-o", "model")
    assert cli("score", "model", "b.csv", "-o", "out.csv", "--json").json["counts"] == [1, 0]
    assert "--header or --no-header" in cli("fit", "c.csv", "--label", -1, "-o", "other", status=2).err


def test_the_same_frame_saved_in_several_ways(cli):
    frame = pd.DataFrame({"x": [1.0, 3, 5, 7], "flag": [True, False] * 2, "y": [0, 0, 1, 1]}, index=[5, 6, 8, 9])
    frame.rename_axis("id").to_parquet("a.parquet")
    frame.to_csv("b.csv")
    frame.astype({"y": float}).to_csv("c.csv")
    report = cli("fit", "a.parquet", "b.csv", "c.csv", "--label", "y", "--density", "qda", "-o", "model", "--json").json
    assert (report["classes"], report["features"], report["counts"]) == ([0, 1], ["x", "flag"], [6, 6])
    assert_allclose(jb.load("model").density.means, [[2, 0.5], [6, 0.5]])


def test_accents_in_either_form_are_one_label_and_case_is_pointed_out(cli):
    Path("a.csv").write_text("x,kind\n1,caf\u00e9\n2,cafe\u0301\n5,tea\n6,Tea\n", encoding="utf-8")
    done = cli("fit", "a.csv", "--label", "kind", "-o", "model", "--json")
    assert done.json["classes"] == ["Tea", "caf\u00e9", "tea"]
    assert "'Tea', 'tea' look alike" in done.err


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_the_delimiter_is_found_beside_escaped_quotes_and_in_long_lines(delimiter):
    spark = ["id~note~y\n", *(f'{i}~"said \\"a; b| c\\" twice"~{i % 2}\n' for i in range(30))]
    wide = ["~".join(["0.123456789012345678901234567890123456789"] * 60_000) + "\n"] * 3
    for lines in spark, wide:
        assert _sniff_delimiter([line.replace("~", delimiter) for line in lines]) == delimiter


@pytest.mark.parametrize(
    "content",
    [
        BODY.replace(",007", ',"a|b|c|0",007').replace(",Yes", ',"a|b|c|1",Yes'),
        BODY.replace(",", "\t").replace("\t007", '\t"1,2,3,4,5"\t007').replace("\tYes", '\t"5,4,3,2,1"\tYes'),
        '"len, cm";"mass, g, max";"kind"\n' + BODY.replace(",", ";").replace(".", ","),
        "Run 1, 2, 3\n" + SAVED["decimal commas"],
    ],
    ids=["bars in quotes", "commas in quotes", "commas in names", "commas in a title"],
)
def test_other_delimiters_in_text_do_not_count(content, tmp_path):
    (tmp_path / "a.csv").write_text(content)
    model = jb.fit_files(tmp_path / "a.csv", np.int64(-1), "lda", features=[0, 1])
    assert model.classes == ("007", "Yes")
    assert_allclose(model.density.means, MEANS)


def test_backslash_escapes_and_empty_cells_keep_every_row_in_its_place(cli):
    Path("a.csv").write_text(CLEAN)
    cli("fit", "a.csv", "--label", "kind", "--density", "lda", "-o", "model")
    Path("b.csv").write_text('length,mass,note\n2,3,"said \\"a,b\\" twice"\n,,\n\n8,30,"C:\\\\"\n,,\n')
    cli("score", "model", "b.csv", "-o", "out.parquet", "--keep", "note", "--outputs", "n_missing")
    assert pd.read_parquet("out.parquet").to_numpy().tolist() == [['said "a,b" twice', 0], ["", 2], ["C:\\", 0]]
