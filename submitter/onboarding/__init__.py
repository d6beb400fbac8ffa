"""Getting started at a new site: `submit init` and `submit doctor`."""
