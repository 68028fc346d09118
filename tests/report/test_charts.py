import re

import numpy as np
import pytest

from safetrain.report._axes import value_axis

from .runs import incident, make_run, report, row, skipped


def losses(folder, values):
    rows = [{"step": step, "loss": value, "skipped": value is None} for step, value in enumerate(values)]
    return report(make_run(folder, rows)).chart("loss")


def labels(chart):
    return [text.text for text in chart.all("text", "y")]


def test_the_trainers_own_metrics_come_first(tmp_path):
    page = report(make_run(tmp_path, [row(0, aux=2, note="text", flag=True, **{"val/accuracy": 0.5})]))
    titles = [title.text for title in page["charts"].all("b")]
    assert titles == ["Loss", "Gradient norm", "Loss scale", "Throughput", "val/accuracy", "Learning rate", "aux"]


def test_downsampling_keeps_single_spikes_both_ways(tmp_path):
    values = [1.0] * 20_001
    values[5_000], values[15_000] = 9.0, -7.0
    columns = np.array(re.findall(r"M(\d+) (\d+)V(\d+)", losses(tmp_path, values).path("spread")), dtype=int)
    assert len(columns) < 500
    (x_up, top, base), (x_down, same_base, bottom) = columns[columns[:, 1] != columns[:, 2]]
    assert (x_up, x_down) == pytest.approx((250, 750), abs=2)
    assert base - top == bottom - same_base > 400


def test_a_skipped_step_is_a_gap_and_a_mark(tmp_path):
    chart = losses(tmp_path, [5.0, 6.0, None, 6.0, 5.0])
    assert [x for x, _ in chart.points("line")] == [0, 250, 750, 1000]
    assert chart.path("line").count("M") == 2
    assert chart.points("gaps") == [(500, 0)]
    assert "min 5 " in chart.text


def test_one_skipped_step_among_many_is_marked_and_is_not_zero(tmp_path):
    chart = losses(tmp_path, [None if step == 2500 else 5.0 + step % 2 for step in range(5001)])
    assert chart.points("gaps") == [(500, 0)]
    assert "min 5 " in chart.text
    assert np.ptp([y for _, y in chart.points("line")]) < 200


def test_a_point_between_gaps_gets_a_dot(tmp_path):
    chart = losses(tmp_path, [1.0] * 49 + [None, 2.0, None] + [1.0] * 49)
    assert [x for x, _ in chart.points("dots")] == [500]


def test_a_run_of_nothing_but_skips_draws_no_line(tmp_path):
    chart = report(make_run(tmp_path, map(skipped, range(3)))).chart("loss")
    assert "no finite values" in chart.text
    assert not chart.path("line")


def test_each_optimizer_has_an_unbroken_line(tmp_path):
    rows = [{"step": n, "critic/loss": -n} | ({} if n % 5 else {"generator/loss": n}) for n in range(11)]
    page = report(make_run(tmp_path, rows))
    generator = page.chart("generator/loss")
    assert [x for x, _ in generator.points("line")] == [0, 500, 1000]
    assert generator.path("line").count("M") == 1 and not generator.path("gaps")
    assert "-10" in labels(page.chart("critic/loss"))


def test_incidents_and_rollbacks_are_marked_and_linked(tmp_path):
    incidents = [incident(step=2, last_step=4), incident(step=8, kind="divergence", action="rolled_back")]
    page = report(make_run(tmp_path, map(row, range(11)), incidents))
    chart = page.chart("grad_norm")
    assert chart.points("cured") == [(200, 0), (400, 0)]
    assert chart.points("rollback") == [(800, 0)]
    kinds = {page[link.attrs["href"][1:]].all("h3")[0].text for link in chart.all("a")}
    assert kinds == {"forward_overflow", "divergence"}


@pytest.mark.parametrize(
    ("values", "kind"),
    [([1, 2, 3], "linear"), ([1, 2, 1e4], "log"), ([-1, -2, 1e4], "symmetric log"), ([0, 1, 2, 1e4], "symmetric log")],
)
def test_a_spike_does_not_flatten_the_rest(values, kind):
    axis = value_axis(np.array(values, dtype=float))
    first, second = axis.place(np.array(values[:2], dtype=float))
    assert axis.kind == kind
    assert abs(first - second) > 0.03


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "values",
    [[0.0], [0.0, 0.0], [-1.7e308, 1.7e308], [5e-324, 1e-323], [1e-320, 1e-300, 1e300], [1.0, 1.0000001], [-3, -900]],
)
def test_any_finite_values_stay_inside_the_chart(tmp_path, values):
    chart = losses(tmp_path, values)
    assert len(chart.points("dots")) == len(values)
    assert all(0 <= y <= 1000 for _, y in chart.points("dots"))
    assert len(set(labels(chart))) == len(labels(chart)) > 0
