"""The lists of cells and features beside a matrix, as people save them."""

import pytest

import jitsparse as js
from tests.io.test_formats import FEATURES, FOLDERS, array, fill

pytestmark = pytest.mark.filterwarnings("error")

RANGER, PARSE = FOLDERS["Cell Ranger"], FOLDERS["Parse"]

#: Each holds the ids a, b and c, with the symbols A, B and C.
GENE_LISTS = [
    ",gene_id,gene_name,genome\n0,a,A,hg\n1,b,B,hg\n2,c,C,hg\n",
    "genome,gene_name,gene_id\nhg,A,a\nhg,B,b\nhg,C,c\n",
    "Genome;Gene Name;Gene ID\r\nhg;A;a\r\n;;\r\nhg;B;b\r\nhg;C;c\r\n",
    "My genes\n\ngene_id\tgene_name\na\tA\nb\tB\nc\tC\n",
    '"gene_id" "gene_name"\n"1" "a" "A"\n"2" "b" "B"\n"3" "c" "C"\n',
    ",gene_symbols\na,A\nb,B\nc,C\n",
    "gene_name\na\tA\nb\tB\nc\tC\n",
    "a,A\nb,B\nc,C\n",
    "a,A\t\nb,B\xa0\nc,C\n",
    "1\ta\tA\n2\tb\tB\n3\tc\tC\n",
    "1\ta\tA\tGene Expression\n2\tb\tB\tGene Expression\n3\tc\tC\tGene Expression\n",
    "V1\tV2\na\tA\nb\tB\nc\tC\n",
    '"V1"\t"V2"\n"2"\t"a"\t"A"\n"4"\t"b"\t"B"\n"9"\t"c"\t"C"\n',
    '"V1" "V2"\n"p" "a" "A"\n"q" "b" "B"\n"r" "c" "C"\n',
    ",0,1\n2,a,A\n4,b,B\n9,c,C\n",
    "a A\nb  B\nc C \n",
    "a A Gene Expression\nb B Gene Expression\nc C Gene Expression\n",
    "# from the core\n#version 2\na\tA\nb\tB\nc\tC\n",
]
#: Lists of three features, and their names.
FEATURE_LISTS = [
    ("CD4 TotalSeqB\nCD8 TotalSeqB\nCD3 TotalSeqC\n", "CD4 TotalSeqB|CD8 TotalSeqB|CD3 TotalSeqC"),
    ("CD4\nIgG1 control\nCD8\n", "CD4|IgG1 control|CD8"),
    ("ENSG1 CD4\nENSG2 CD8\nENSG3 CD3\n", "ENSG1|ENSG2|ENSG3"),
    ("#1\n#2\n#3\n", "#1|#2|#3"),
    ("# ids\n#1\na\n#3\n", "#1|a|#3"),
    (",gene_symbols\n7157,TP53\n672,BRCA1\n920,CD4\n", "7157|672|920"),
    ("chr1\t5\t9\nchr1\t12\t19\nchr2\t5\t9\n", "chr1:5-9|chr1:12-19|chr2:5-9"),
]
#: Lists of two cells, and their names.
CELL_LISTS = [
    ("barcode\nx\ny\n", "x|y"),
    ('"","x"\n"1","p"\n"2","q"\n', "p|q"),
    ('"x"\n"3" "p"\n"7" "q"\n', "p|q"),
    ("x\n3 p\n7 q\n", "p|q"),
    ("well\tgenes\nx\t12\ny\t15\n", "x|y"),
    ("genes\tcounts\nx\t12\t30\ny\t15\t31\n", "x|y"),
    ("\tid\nx\tdonor\ny\tdonor\n", "x|y"),
    ("barcode donor\nx d1\ny d1\n", "x|y"),
    ("cell 1\ncell 2\n", "cell 1|cell 2"),
    ("AAAC donor1\nCCCG donor1\n", "AAAC donor1|CCCG donor1"),
    ("AAAC donor1\nCCCG donor2\n", "AAAC donor1|CCCG donor2"),
    ("1,1\t\n1,2\t\n", "1,1|1,2"),
    ("0\n1\n", "0|1"),
]


@pytest.mark.parametrize("genes", GENE_LISTS)
@pytest.mark.parametrize(("files", "name"), [(PARSE, "all_genes.csv"), (RANGER, "features.tsv")])
def test_gene_lists_give_ids_and_symbols(genes, files, name, tmp_path):
    dataset = js.load(fill(tmp_path, files | {name: genes}))
    assert dataset.column_names == ["a", "b", "c"]
    assert dataset.column_data["gene_symbols"].tolist() == ["A", "B", "C"]


@pytest.mark.parametrize(("features", "names"), FEATURE_LISTS)
def test_feature_lists_give_their_names(features, names, tmp_path):
    dataset = js.load(fill(tmp_path, RANGER | {"features.tsv": features}))
    assert dataset.column_names == names.split("|")


@pytest.mark.parametrize(("cells", "names"), CELL_LISTS)
def test_cell_lists_give_their_names(cells, names, tmp_path):
    dataset = js.load(fill(tmp_path, RANGER | {"barcodes.tsv": cells}))
    assert dataset.row_names == names.split("|")


def test_10xs_three_columns_come_before_row_numbers(tmp_path):
    features = "1\tCD4\tAntibody Capture\n2\tCD8\tGene Expression\n3\tCD3\tGene Expression\n"
    with pytest.warns(UserWarning, match="several types"):
        dataset = js.load(fill(tmp_path, RANGER | {"features.tsv": features}))
    assert dataset.column_names == ["1", "2", "3"]
    assert dataset.column_data["gene_symbols"].tolist() == ["CD4", "CD8", "CD3"]
    assert dataset.column_data["feature_types"][0] == "Antibody Capture"


def test_a_comma_after_what_repeats_is_part_of_a_cells_name_and_ambiguous_in_a_features(tmp_path):
    with pytest.raises(ValueError, match=r"features\.tsv holds ','"):
        js.load(fill(tmp_path, RANGER | {"features.tsv": "a,1\na,2\nb,3\n"}))
    quoted = js.load(fill(tmp_path, RANGER | {"features.tsv": '"a,1"\n"a,2"\n"b,3"\n'}))
    assert quoted.column_names == ["a,1", "a,2", "b,3"]
    dataset = js.load(fill(tmp_path, RANGER | {"barcodes.tsv": "1,1\n1,2\n"}))
    assert dataset.row_names == ["1,1", "1,2"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("features.tsv", FEATURES + "d\tD\tGene Expression\n", "has 4 lines, but"),
        ("barcodes.tsv", "p\nq\nr\n", "has 3 lines, but"),
        ("features.tsv", "gene_id\na\nb\n", "has 2 lines, but"),
        ("features.tsv", "# a comment\na\nb\n", "has 2 lines, but"),
        ("features.tsv", "My list\na\tA\nb\tB\nc\tC\n", "has 4 lines, but"),
        ("features.tsv", "hg\ta\nhg\tb\nhg\tc\n", "is 'hg'"),
    ],
)
def test_a_list_that_does_not_fit_is_refused(name, content, cause, tmp_path):
    with pytest.raises(ValueError, match=f"{name} {cause}") as caught:
        js.load(fill(tmp_path, RANGER | {name: content}))
    assert "transposed" not in str(caught.value)


def test_alevin_frys_three_columns_for_each_gene_are_named_as_the_cause(tmp_path):
    files = {
        "quants_mat.mtx": "%%MatrixMarket matrix coordinate real general\n2 6 1\n1 4 5\n",
        "quants_mat_rows.txt": "x\ny\n",
        "quants_mat_cols.txt": "a\nb\n",
    }
    with pytest.raises(ValueError, match="a spliced, an unspliced and an ambiguous column"):
        js.load(fill(tmp_path, files))


def test_a_prefix_chooses_its_own_sample_and_not_a_longer_one(tmp_path):
    for prefix, count in ("a_", "1"), ("a_more_", "2"):
        fill(tmp_path, {prefix + name: text.replace("7", count) for name, text in RANGER.items()})
    assert array(js.load(tmp_path / "a_"))[1, 2] == 1
    assert array(js.load(tmp_path / "a_more_"))[1, 2] == 2


@pytest.mark.parametrize("id_heading", ["Gene stable ID", "Entrez ID"])
def test_no_column_of_a_list_of_features_is_dropped(id_heading, tmp_path):
    text = f"{id_heading}\tGene name\tGene type\ng1\tA\tcoding\ng2\tB\tlnc\ng3\tB\tlnc\n"
    dataset = js.load(fill(tmp_path, RANGER | {"features.tsv": text}))
    assert dataset.column_names == ["g1", "g2", "g3"]
    data = {key: values.tolist() for key, values in dataset.column_data.items()}
    assert data == {"gene_symbols": ["A", "B", "B"], "Gene type": ["coding", "lnc", "lnc"]}


@pytest.mark.parametrize("name", ["all_guides.csv", "all_grnas.csv"])
def test_the_list_whose_length_fits_names_the_columns_of_a_parse_folder(name, tmp_path):
    files = {
        "count_matrix.mtx": "%%MatrixMarket matrix coordinate integer general\n1 2 1\n1 2 5\n",
        "cell_metadata.csv": "bc_wells,sample\n01_01,a\n",
        "all_genes.csv": "gene_id,gene_name\ng1,A\ng2,B\ng3,C\n",
        name: "gene_id,gene_name\nguide1,A\nguide2,B\n",
    }
    assert js.load(fill(tmp_path, files)).column_names == ["guide1", "guide2"]
