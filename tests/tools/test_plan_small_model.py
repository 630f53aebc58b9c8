import re
import sys

from tools import plan_small_model


def test_the_plan_mends_what_a_plain_cast_breaks(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["plan_small_model.py", "--device", "cpu"])
    plan_small_model.main()
    assert re.search(r"float16 on other inputs: error \d.*plain cast nan", capsys.readouterr().out)
