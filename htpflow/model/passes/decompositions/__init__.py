"""Import passes that rewrite an operator, or a form of it, that HTP has no right kernel for."""
