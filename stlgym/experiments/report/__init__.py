"""Tables, figures and a page from finished runs. `writing.write_report` is the way in."""
