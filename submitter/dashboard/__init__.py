"""`submit dashboard`: pages, a JSON API and metrics over the user's runs. It needs the `dashboard` extra."""
