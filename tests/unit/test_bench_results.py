"""How `make bench` turns samples into a table."""

import pytest

from side_by_side import results
from side_by_side.__main__ import parse
from side_by_side.results import Figure


def row(figure):
    return [cell.strip() for cell in results.table([figure]).splitlines()[-1].split("|")[1:-1]]


def test_the_ratio_is_of_the_medians():
    figure = Figure("Start", "s", target=0.75, ours=[30, 90, 40], baseline=[80, 100, 70])
    assert row(figure) == ["Start", "40 s (30 to 90)", "80 s (70 to 100)", "0.50x", "at most 0.75x"]


@pytest.mark.parametrize(
    ("figure", "verdict"),
    [
        (Figure("", "s", target=0.6, ours=[7], baseline=[10]), "at most 0.6x: **missed**"),
        (Figure("", "", target=1, more_is_better=True, ours=[9], baseline=[10]), "at least 1x: **missed**"),
        (Figure("", "", target=1, more_is_better=True, ours=[11], baseline=[10]), "at least 1x"),
        (Figure("", "GB", limit=5.5, ours=[6], baseline=[12]), "at most 5.5 GB: **missed**"),
        (Figure("", "s", target=0.06, ours=[350]), ""),
    ],
)
def test_a_miss_is_marked_and_a_ratio_without_a_baseline_is_not_judged(figure, verdict):
    assert row(figure)[-1] == verdict


def test_a_part_replaces_only_its_own_results(tmp_path):
    path = tmp_path / "results.json"
    results.keep(path, "pull", [Figure("Pull", "s", ours=[1])])
    results.keep(path, "eager", [Figure("Start", "s", ours=[2])])
    kept = results.keep(path, "pull", [Figure("Pull", "s", ours=[3])])
    assert [(figure.name, figure.ours) for figure in kept] == [("Pull", [3]), ("Start", [2])]


def test_no_rounds_is_refused(capsys):
    with pytest.raises(SystemExit):
        parse(["--rounds", "0"])
    assert "--rounds must be 1 or more" in capsys.readouterr().err
