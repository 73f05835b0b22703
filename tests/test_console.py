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


def test_a_terminal_gets_lines_that_wrap_between_words_and_a_pipe_gets_them_whole(capsys):
    path = "runs/a-very-long-name-of-a-run/checkpoints/step-10"
    line = f"data    1,234,567 tokens in 12,345 well-formed documents of {path}"
    for terminal in (True, False):
        type(console.console)(force_terminal=terminal, width=30, soft_wrap=True, highlight=False).print(line)
    assert capsys.readouterr().out.splitlines() == [
        "data    1,234,567 tokens in",
        "        12,345 well-formed",
        "        documents of",
        f"        {path}",
        line,
    ]
