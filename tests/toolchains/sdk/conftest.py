from tests.support.adb import attach, phone
from tests.support.sdk_project import built, project, sdk

__all__ = ["attach", "built", "phone", "project", "sdk"]
