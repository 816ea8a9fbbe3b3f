"""One HTML file that works offline: `report` and `comparison` each make one, with `template`.
Jinja escapes the job's words, and scripts set only text."""
