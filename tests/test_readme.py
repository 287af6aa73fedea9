import re
from pathlib import Path

import torch


def test_the_readme_example_fuses_and_gives_eagers_tokens(capsys):
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    [code] = re.findall(r"```python\n(.*?)```", readme, flags=re.DOTALL)
    names = {"__name__": __name__}
    exec(compile(code, "README.md", "exec"), names)
    assert torch.equal(names["tokens"], names["head"](names["ids"], names["hidden"]))
    assert "eh_proj x1, lm_head_argmax x1" in capsys.readouterr().out
