"""`submit dashboard`: pages, a JSON API and metrics over one work folder. It needs the `dashboard` extra."""
