import logging

import pytest

from semdec import progress


@pytest.mark.parametrize(("level", "last"), [(logging.INFO, ["Reading: 3 of 3 rows, 00:00 left"]), (logging.ERROR, [])])
def test_a_log_file_gets_whole_lines_from_rank_0_alone(level, last, monkeypatch, caplog, capsys):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    monkeypatch.setattr(progress.log, "handlers", [caplog.handler])
    caplog.set_level(level, "semdec")
    assert list(progress.progress("Reading", "rows", 3, "abc")) == ["a", "b", "c"]
    assert caplog.messages[-1:] == last
    assert capsys.readouterr().err == ""
