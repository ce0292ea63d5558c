"""The interfaces that every format implements, and the code that formats share."""
