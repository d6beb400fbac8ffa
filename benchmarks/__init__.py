"""`make bench`: compares our speed with other tools and with the release. See docs/speed.md."""
