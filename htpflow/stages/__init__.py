"""One file per stage: what it reads, what it writes, and its checks."""
