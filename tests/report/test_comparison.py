import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.image import imread
from pandas import DataFrame

from hierloss._report.pages import BLUE, PALE_BLUE, write_comparison_plot
from hierloss._tables.output import Output


def test_the_best_method_is_on_top_and_bars_are_to_scale(tmp_path):
    results = {
        "method": [r"$\worse$", "better"],
        "tree_distance": [3.0, 1.0],
        "standard_error": [np.nan, 0.1],
        "seconds": [0.0, 12.0],
    }
    write_comparison_plot(Output(tmp_path / "plot.png"), DataFrame(results))
    pixels = imread(tmp_path / "plot.png")[..., :3]
    best, other = (
        np.isclose(pixels, to_rgb(color), atol=0.002).all(-1).sum(1) for color in (BLUE, PALE_BLUE)
    )
    assert best.argmax() < other.argmax()
    assert 2.9 < other.max() / best.max() < 3.1
