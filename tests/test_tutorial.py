"""Run the tutorial from top to bottom, and check its numbers and plots."""

import re

import matplotlib.pyplot as plt
import numpy as np
import pytest
from manual import ROOT, run_page

PAGE = ROOT / "docs" / "tutorial.md"
H0, H1 = -37.534131, -37.798306
H1_BY_WIDTH = [-37.389236, -37.433139, H1, -38.383232, -39.046967]


def test_tutorial_as_written_gives_expected_numbers_and_plots(tmp_path, monkeypatch):
    plt.switch_backend("Agg")
    variables = run_page(PAGE, tmp_path, monkeypatch)
    plt.close("all")

    exact = dict.fromkeys(["naive", "importance", "harmonic", "bridge", "smc"], -np.log(11))
    for name, logml in (exact | {"h0": H0, "smc0": H0, "h1": H1, "smc1": H1}).items():
        assert abs(variables[name].logml - logml) < 4 * variables[name].se < 0.05, name
    assert not variables["unreliable"].reliable
    assert variables["solved"].logml == pytest.approx(np.log(variables["r"]), abs=1e-5)
    assert abs(variables["solved"].logml + np.log(11)) < 2 * variables["solved"].se
    for factor, logml in zip(variables["factors"], H1_BY_WIDTH, strict=False):
        assert abs(factor.log_bf - (H0 - logml)) < 4 * factor.se < 0.05

    image_names = set(re.findall(r"\(images/(.*?)\)", PAGE.read_text("utf-8")))
    assert {path.name for path in tmp_path.iterdir()} == image_names
    assert all((PAGE.parent / "images" / name).exists() for name in image_names)
