"""The script with which CI runs the Python blocks of the docs."""

from scripts.run_doc_snippets import main

PAGE = """
```python
total = 1
```

<!-- not run: needs a GPU -->
```python
total = 100
```

- In a list:
  ```python
  assert total + 1 == EXPECTED
  ```
"""


def test_blocks_share_a_namespace_and_a_failure_names_its_line(tmp_path, capsys):
    page = tmp_path / "page.md"
    page.write_text(PAGE.replace("EXPECTED", "2"))
    assert main([str(page)]) == 0
    page.write_text(PAGE.replace("EXPECTED", "3"))
    assert main([str(page)]) == 1
    assert 'page.md", line 13' in capsys.readouterr().err
