import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "objectives.md"


def test_the_code_of_the_manual_page_runs_from_top_to_bottom():
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    exec(compile("\n".join(blocks), str(PAGE), "exec"), {})
