"""The toolchains that a worker's machine has."""

from contextlib import suppress
from dataclasses import dataclass, replace

from htpflow.engine.action import Action
from htpflow.engine.cache.digest_cache import DigestCache
from htpflow.errors import InputError, ToolError
from htpflow.toolchains.embedded import compiler_problem
from htpflow.toolchains.sdk.installation import Installation, find_sdk


@dataclass(frozen=True)
class Equipment:
    embedded: bool
    sdk: Installation | None
    digests: DigestCache

    @classmethod
    def here(cls, digests: DigestCache) -> "Equipment":
        sdk = None
        with suppress(InputError):
            sdk = find_sdk()
        return cls(compiler_problem() is None, sdk, digests)

    @property
    def toolchains(self) -> list[str]:
        return [name for name, present in (("embedded", self.embedded), ("sdk", self.sdk)) if present]

    @property
    def tools(self) -> dict[str, str]:
        """As an Action's `tools` name them."""
        return {"qairt": f"{self.sdk.version} {self.sdk.build_id}".strip()} if self.sdk else {}

    def localise(self, action: Action) -> Action:
        """The Action with this machine's SDK, whose files must be those in its key."""
        if self.sdk is None or "sdk" not in action.extras:
            return action
        for name, digest in action.tools.items():
            if "/" in name and not self.digests.holds(self.sdk.root / name, digest):
                raise ToolError(
                    f"the SDK's {name} is not the one that the run has. Unpack the same SDK there."
                )
        return replace(action, extras={**action.extras, "sdk": self.sdk.location})
