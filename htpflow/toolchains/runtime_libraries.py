"""The libraries that an app ships beside a context or an FCB."""

SHARED_LIBRARIES = ("libQnnHtp.so", "libQnnSystem.so")


def arch_libraries(arch: int) -> list[str]:
    """SoCs of one arch share the pair: the Stub runs on the CPU, the Skel on the DSP."""
    return [f"libQnnHtpV{arch}Stub.so", f"libQnnHtpV{arch}Skel.so"]
