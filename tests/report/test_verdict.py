import pytest

from .runs import counts, incident, make_run, report, row, skipped


def verdict(folder, *args, **kwargs):
    element = report(make_run(folder, *args, **kwargs))["verdict"]
    return element.attrs["data-verdict"], element.text


def test_a_clean_run_is_healthy(tmp_path):
    word, why = verdict(tmp_path)
    assert word == "healthy"
    assert "10 steps, none skipped, and no incident" in why


@pytest.mark.parametrize("action", ["promoted", "master_weights", "repaired", "raised_scale", "replaced"])
def test_a_cure_mends(tmp_path, action):
    word, why = verdict(tmp_path, incidents=[incident(action=action)])
    assert word == "mended"
    assert "Cured by" in why and "forward_overflow" in why and "faults remain" not in why


@pytest.mark.parametrize(
    ("action", "said"),
    [
        ("skipped", "Skipped, not cured: bad_input"),
        ("dropped", "Dropped, not cured: bad_input"),
        ("reported", "Reported, not cured: bad_input"),
        ("rolled_back", "Rolled back, not cured: bad_input"),
        ("from_the_future", "Not known to be cured (action: from_the_future): bad_input"),
    ],
)
def test_a_cure_does_not_hide_a_fault_that_remains(tmp_path, action, said):
    word, why = verdict(tmp_path, incidents=[incident(), incident(kind="bad_input", action=action)])
    assert word == "mended"
    assert "faults remain" in why and said in why


@pytest.mark.parametrize("action", ["skipped", "reported", "rolled_back"])
def test_nothing_is_called_mended_that_was_not(tmp_path, action):
    word, why = verdict(tmp_path, incidents=[incident(action=action)])
    assert word == "faulty" and "mended" not in why.lower()


def test_a_mild_note_leaves_the_verdict_as_it_is(tmp_path):
    word, why = verdict(tmp_path, incidents=[incident(kind="no_gradient", action="noted")])
    assert word == "healthy" and "Noted, and harmless: no_gradient" in why


def test_skipped_steps_without_an_incident_are_not_healthy(tmp_path):
    word, why = verdict(tmp_path, [row(0), skipped(1)])
    assert word == "faulty"
    assert "1 of 2 steps was skipped" in why


def test_incidents_that_only_the_summary_counts_are_not_healthy(tmp_path):
    (make_run(tmp_path, incidents=[incident()]) / "incidents.jsonl").unlink()
    assert "The summary counts 1 incident" in report(tmp_path)["verdict"].text


def test_a_halt_gives_its_cause_and_fix(tmp_path):
    word, why = verdict(tmp_path, incidents=[incident(action="halted")], status="halted", reason="Too many skips.")
    assert word == "halted"
    for part in ("step 3", "forward_overflow", "head.box", "65,504", "Too many skips.", "Bound the input"):
        assert part in why


@pytest.mark.parametrize(
    ("status", "step", "expected"), [("running", 9, "halted"), ("running", 3, "faulty"), ("finished", 9, "faulty")]
)
def test_a_halt_counts_until_the_run_gets_past_it(tmp_path, status, step, expected):
    assert verdict(tmp_path, incidents=[incident(action="halted", step=step)], status=status)[0] == expected


@pytest.mark.parametrize(
    ("status", "reason", "expected", "said"),
    [
        ("running", None, "healthy", "still live"),
        ("interrupted", "SIGTERM", "healthy", "interrupted before its end: SIGTERM"),
        ("failed", "KeyError: 'label'", "halted", "failed on an exception: KeyError: 'label'"),
        ("halted", None, "halted", "no reason was recorded"),
        ("paused", None, "healthy", "does not say whether the run has ended"),
    ],
)
def test_a_run_that_did_not_finish_says_so(tmp_path, status, reason, expected, said):
    word, why = verdict(tmp_path, status=status, reason=reason)
    assert word == expected
    assert said in why


def test_a_live_run_is_counted_from_its_logs(tmp_path):
    incidents = [incident(), incident(action="rolled_back", count=2)]
    page = report(make_run(tmp_path, [row(0), skipped(1), row(20)], incidents, status="running", steps=0, skipped=0))
    assert counts(page) == {"Steps": "3", "Skipped": "1", "Incidents": "2", "Rollbacks": "2", "Time": "2.0 s"}
    assert "head.box" in page["layers"].text


def test_validation_that_is_not_finite_raises_doubt(tmp_path):
    _, why = verdict(tmp_path, [row(0, **{"val/loss": None})], metrics={"accuracy": None})
    assert "with doubts" in why and "val/loss and accuracy are not finite" in why


def test_an_incident_that_is_cut_short_raises_doubt(tmp_path):
    (make_run(tmp_path) / "incidents.jsonl").write_text('{"step": 3, "ki')
    assert "may hold incidents" in report(tmp_path)["verdict"].text


def test_a_capped_spike_is_no_divergence(tmp_path):
    word, why = verdict(tmp_path, incidents=[incident(kind="divergence", action="capped")])
    assert word == "faulty" and "Capped, not cured: spike" in why and "diverge" not in why


def test_dropped_micro_batches_are_counted_as_data(tmp_path):
    _, why = verdict(tmp_path, incidents=[incident(kind="bad_input", action="dropped")], share_left_out=0.05)
    assert "5.0% of the data was left out" in why


@pytest.mark.parametrize(
    ("status", "expected", "said"), [("diverged", "diverged", "run diverged"), ("data_left_out", "faulty", "40%")]
)
def test_a_cure_does_not_hide_how_the_run_ended(tmp_path, status, expected, said):
    word, why = verdict(tmp_path, incidents=[incident()], status=status, reason="Because.", share_left_out=0.4)
    assert word == expected and said in why and "Because." in why
