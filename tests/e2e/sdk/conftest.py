from tests.support.adb import attach, phone
from tests.support.sdk_project import embedded_build, project, sdk

__all__ = ["attach", "embedded_build", "phone", "project", "sdk"]
