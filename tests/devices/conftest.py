from tests.support.adb import attach, phone

__all__ = ["attach", "phone"]
