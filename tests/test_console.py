from hydralm.common import console


def test_piped_progress_is_plain_lines_whose_estimate_leaves_out_the_slow_start(monkeypatch, capsys):
    clock = iter([0, 100, 105, 110, 111])
    monkeypatch.setattr(console, "time", type("Time", (), {"monotonic": lambda: next(clock)}))
    with console.track("training", 4) as advance:
        for step in range(1, 5):
            advance(1, f"step {step}")
    assert capsys.readouterr().err.splitlines() == [
        "training   25%  step 1",
        "training   75%  step 3  0:00:05 left",
        "training  100%  step 4",
    ]
