"""Import passes that decompose an operator, or a form of it, that HTP refuses or computes wrongly."""
