import re

import pytest


@pytest.mark.parametrize("page", ["environments.md", "replay.md"])
def test_the_samples_of_a_page_run_in_order(page, request):
    samples = re.findall(r"```python\n(.*?)```", (request.config.rootpath / "docs" / page).read_text("utf-8"), re.S)
    assert any("assert" in sample for sample in samples)
    exec("\n".join(samples), {})
