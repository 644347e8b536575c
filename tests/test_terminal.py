import logging

import pytest

from semdec import terminal


@pytest.mark.parametrize(("level", "last"), [(logging.INFO, ["Reading: 3 of 3 rows, 00:00 left"]), (logging.ERROR, [])])
def test_a_log_file_gets_whole_lines_from_rank_0_alone(level, last, monkeypatch, caplog, capsys):
    monkeypatch.setattr(terminal, "PROGRESS_LINE_SECONDS", 0)
    caplog.set_level(level, "semdec")
    assert list(terminal.progress_bar("Reading", "rows", 3, "abc")) == ["a", "b", "c"]
    assert capsys.readouterr().err.splitlines()[-1:] == last
