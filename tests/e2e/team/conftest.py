from tests.support.team import remote, s3, text

__all__ = ["remote", "s3", "text"]
