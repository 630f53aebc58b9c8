"""The reports in the docs are the ones that their code prints."""

import re
from pathlib import Path

import pytest


def headlines(output):
    """The lines that no torch release or processor should change."""
    return re.findall(r"^(?:Audit of [^.]*|\[.*|Raised in [^,]*|precise\..*)", output, re.MULTILINE)


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize("page", ["audit.md", "errors.md"])
def test_printed_output(page, capsys):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    namespace, printed, checked = {}, "", 0
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(block, namespace)
            printed = capsys.readouterr().out
        elif language == "text":
            assert headlines(printed) == headlines(block)
            checked += len(headlines(block))
    assert checked
