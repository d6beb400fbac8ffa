"""The work folder: its layout, its records, and the rules for readiness, retries and reuse that every engine shares."""
