import copy
import json
import pickle
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hierloss import Hierarchy
from hierloss._core.hierarchy import tables_of
from hierloss._core.nodes import nodes_from_parents
from tests.reference import seeds, trees


def test_golden_node_ids_and_fingerprint():
    tree = Hierarchy.from_paths(["b > Z", "b > a > x", "É > k", "B", "a > 9", "a > 10"])
    assert tree.decode(range(len(tree))) == [
        *["", "B", "a", "b", "É"],
        *["a > 10", "a > 9", "b > Z", "b > a", "É > k"],
        "b > a > x",
    ]
    assert tree.fingerprint.hex()[:16] == "c33ce44b81115980"


@given(trees())
def test_tables_equal_the_definitions(ref):
    tree, nodes = ref.tree, range(ref.n)
    assert list(tree.paths) == ref.paths
    assert (len(tree), tree.height, tree.num_scores) == (ref.n, ref.height, len(ref.column_sets()))
    assert (tree.labels.tolist(), tree.root) == (ref.labels, ref.root)
    assert tree.ancestors.tolist() == [[ref.ancestor(y, j) for j in range(ref.height + 1)] for y in nodes]
    ids = torch.arange(ref.n)
    assert tree.distance(ids[:, None], ids).tolist() == [[ref.distance(a, b) for b in nodes] for a in nodes]
    assert tree.multi_hot(ids).tolist() == [[v in ref.closure(y) for v in ref.below_root] for y in nodes]


@given(trees(), seeds)
def test_the_order_of_the_input_never_matters(ref, seed):
    shuffled = random.Random(seed).sample(ref.paths, ref.n)
    assert list(Hierarchy.from_paths(shuffled).paths) == sorted(ref.paths, key=lambda x: (len(x), x))
    assert Hierarchy.from_paths(shuffled) == Hierarchy.from_paths(ref.paths)


names = st.text("a>\\/, ", min_size=1, max_size=4).filter(str.strip)


@given(st.lists(st.lists(names, min_size=1, max_size=3), min_size=1, max_size=8), st.sampled_from(">/"))
def test_decode_round_trips_whatever_a_name_holds(paths, sep):
    tree = Hierarchy.from_paths(paths, sep=sep)
    ids = torch.arange(1, len(tree))
    assert torch.equal(tree.encode(tree.decode(ids)), ids)
    assert Hierarchy.from_paths(tree.decode(ids)) == tree
    assert Hierarchy.from_dict(tree.to_dict()).paths == tree.paths


def test_a_node_is_its_path():
    tree = Hierarchy.from_paths(["A > Other", "B > Other", "A > A"])
    assert tree.distance(tree.encode(["A > Other"]), tree.encode(["B>Other"])).item() == 4
    assert tree.encode(["A", "A > A"]).tolist() == [1, 3]
    with pytest.raises(ValueError, match="'A > Other', 'B > Other'"):
        tree.encode(["Other"])


def test_codes_identify_nodes_and_titles_are_shown():
    parents = {"01": None, "0102": "01", "0101": "01", "0103": "01"}
    titles = {"01": "Animals", "0101": "Other", "0102": "Other", "0103": "Cattle"}
    tree = Hierarchy(nodes_from_parents(parents, titles=titles))
    assert tree.codes == ("", "01", "0101", "0102", "0103")
    assert tree.decode([2, 4]) == ["Animals > Other (0101)", "Animals > Cattle"]
    assert tree.encode(["0102", "Cattle", "Animals > Other (0101)", ()]).tolist() == [3, 4, 2, 0]
    assert tree == Hierarchy(nodes_from_parents(parents, titles=titles | {"01": "Live animals"}))


def test_roots():
    assert Hierarchy.from_edges([("r", "a"), ("a", "b")]).paths == ((), ("a",), ("a", "b"))
    assert Hierarchy.from_edges([(1, 2), (3, 4)]).decode([1, 4]) == ["1", "3 > 4"]
    assert Hierarchy.from_paths(["a/b"], sep="/").encode(np.array(["a/b", "a > b"])).tolist() == [2, 2]


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ([("r", "x"), ("a", "b"), ("b", "a")], "cycle: 'b' → 'a' → 'b'"),
        ([("a", "a")], "cycle: 'a' → 'a'"),
        ([("a", "c"), ("b", "c")], "'c' has two parents, 'a' and 'b'"),
        ([("a", "b", 1), ("a", "b", 2)], "two lengths"),
        *[([("a", "b", bad)], "'a' → 'b' has length") for bad in (0, -1, np.nan, np.inf, "2", None, 1e60)],
        ([("a", " ")], r"\('a', ' '\) holds an empty name"),
        (["ab"], "not an edge"),
        ([], "at least one node"),
    ],
)
def test_bad_edges(edges, message):
    with pytest.raises(ValueError, match=message):
        Hierarchy.from_edges(edges)


def test_bad_paths_labels_and_ids():
    with pytest.raises(ValueError, match="'A >  > C' holds an empty name"):
        Hierarchy.from_paths(["A >  > C"])
    for bad in ("A > B", [float("nan")], [("A", None)]):
        with pytest.raises(TypeError):
            Hierarchy.from_paths(bad)
    tree = Hierarchy.from_paths(["Animal > Dog"])
    for bad in ("Dog", [2], torch.tensor([2])):
        with pytest.raises(TypeError):
            tree.encode(bad)
    with pytest.raises(ValueError, match=r"root is written \(\)"):
        tree.encode([""])
    with pytest.raises(ValueError, match="nearest are 'Animal > Dog'"):
        tree.encode(["Animal > Dogs"])
    with pytest.raises(ValueError, match="-1 is not a node id"):
        tree.decode([-1])
    with pytest.raises(ValueError, match="-100 is not a node id"):
        tree.distance(torch.tensor(1), torch.tensor(-100))
    assert tree.decode(tree.encode([])) == []


def test_a_tree_is_immutable_and_can_be_copied():
    tree = Hierarchy.from_paths(["a > b"])
    tree.ancestors.zero_()
    assert tree.ancestors[2].tolist() == [0, 1, 2]
    with pytest.raises(AttributeError):
        tree.paths = ()
    assert pickle.loads(pickle.dumps(tree)) == copy.deepcopy(tree) == tree


def test_a_million_nodes_take_tables_of_n_times_h():
    tree = Hierarchy.from_edges((str((i - 1) // 32), str(i)) for i in range(1, 1_000_000))
    assert (len(tree), tree.height) == (1_000_000, 4)
    assert max(x.numel() for x in tables_of(tree) if torch.is_tensor(x)) == len(tree) * (tree.height + 1)


@given(trees())
def test_parents_children_and_leaves_agree_with_the_paths(ref):
    tree = ref.tree
    for node, path in enumerate(tree.paths):
        below = [v for v, other in enumerate(tree.paths) if other and other[:-1] == path]
        assert tree.children(node).tolist() == tree.children(path).tolist() == below
        assert (node in tree.leaves) == (not below)
        assert tree.paths[tree.parents[node]] == path[:-1]
        assert not path or tree.names[node] == path[-1]
        assert tree.level_starts[len(path) + 1] == len(ref.up_to(len(path)))
        assert tree.lengths[node] == tree.distance(torch.tensor(node), tree.parents[node])


def test_a_dict_is_a_whole_copy_and_an_edited_one_is_refused():
    tree = Hierarchy.from_paths(["a/b", "a/c"], sep="/", internal_labels=True)
    saved = json.loads(json.dumps(tree.to_dict()))
    assert Hierarchy.from_dict(saved) == tree
    assert Hierarchy.from_dict(saved).encode(["a/c"]).tolist() == [3]
    tree.to_dict()["keys"].reverse()
    assert tree.to_dict() == saved
    with pytest.raises(ValueError, match="'b', is out of order"):
        Hierarchy.from_dict(saved | {"keys": ["", "a", "c", "b"]})
    with pytest.raises(ValueError, match="lacks 'parents'"):
        Hierarchy.from_dict({"a": ["b"]})


def test_a_large_tree_is_printed_and_drawn_in_part():
    tree = Hierarchy.from_paths(f"top {i % 12} > $mid {i % 300}$ > leaf {i}" for i in range(600))
    lines = str(tree).splitlines()
    assert lines[:3] == ["913 nodes with the root, 600 leaves, height 3", "(root)", "  top 0"]
    assert (lines[6], lines[-1]) == ("    … and 22 more", "  … and 2 more")
    figure, ax = tree.plot("top 0", depth=1)
    figure.canvas.draw()
    texts = {text.get_text() for text in ax.texts}
    assert len(texts) == 22
    assert {"top 0", "$mid 0$ (+2)", "… and 5 more"} < texts
    with pytest.raises(ValueError, match="not a node id"):
        tree.plot(913)
