"""The spec's targets, bundle, verify and profile sections, and the combinations that HTP refuses."""

from dataclasses import replace
from typing import get_args

from htpflow.errors import did_you_mean
from htpflow.spec.pipeline import Bundle, ProfileEntry, Route, Target, Verify
from htpflow.spec.section import Section
from htpflow.spec.socs import Soc, find_soc, require_hextimate

OPTIONS = ("vtcm_mb", "optimization", "hvx_threads", "dlbc")
_OTHER_BACKENDS = {"cpu", "gpu", "dsp", "hta", "lpai", "aic"}
_FIRST_ARCH_THAT_SHARES = 73


def read_targets(spec: Section) -> tuple[Target, ...]:
    targets: dict[int, Target] = {}
    for entry in (entry.expanded("soc") for entry in spec["targets"].entries()):
        backend = (
            entry.get("soc") if entry.get("soc").lower() in _OTHER_BACKENDS else entry.get("backend", "htp")
        )
        if backend.lower() != "htp":
            raise entry.error(
                f"{backend} is not an HTP target, and htpflow builds for HTP alone. Name a SoC."
            )
        soc = _soc(entry["soc"])
        if soc.id in targets:
            alias = (
                ""
                if entry.get("soc").upper() == soc.name
                else f" ({entry.get('soc')} is another name for it)"
            )
            raise entry.error(
                f"{soc.name} is a target twice{alias}. Keep one, or compare options in a matrix."
            )
        if len(spec.get("graphs", ())) > 1:
            _refuse_unshareable(entry, soc)
        targets[soc.id] = _with_options(Target(soc, soc.vtcm_mb), entry)
    return tuple(targets.values())


def read_bundle(spec: Section, targets: tuple[Target, ...]) -> Bundle | None:
    if spec.get("bundle", len(targets) > 1) is False:
        return None
    bundle = Bundle(**spec["bundle"].given("weight_sharing"))
    for entry in spec["targets"].entries():
        if bundle.weight_sharing and entry.get("dlbc"):
            raise entry["dlbc"].error(
                "DLBC cannot go with weight sharing. Remove dlbc, or set `bundle: {weight_sharing: false}`."
            )
    return bundle


def read_verify(section: Section, targets: tuple[Target, ...]) -> Verify:
    entries = section["targets"].entries()
    if not entries:
        firsts = {target.soc.numeric_class: target for target in reversed(targets)}
        chosen = {target.soc for target in firsts.values()}
    elif entries[0].value.lower() == "all":
        chosen = {target.soc for target in targets}
    else:
        chosen = {_target_named(entry, targets).soc for entry in entries}
    devices = tuple(dict.fromkeys(section["devices"].names()))
    return Verify(tuple(target for target in targets if target.soc in chosen), devices)


def read_profiles(
    spec: Section, targets: tuple[Target, ...], bundle: Bundle | None
) -> tuple[ProfileEntry, ...]:
    if not spec["profile"]:
        return tuple(ProfileEntry("optrace" if spec["command"] else "static", target) for target in targets)
    profiles: dict[object, ProfileEntry] = {}
    for entry in (entry.expanded("route") for entry in spec["profile"].entries()):
        route = _route(entry, bundle, default="optrace" if spec["command"] else "static")
        chosen = _profiled_targets(entry, route, targets)
        if len(chosen) > 1 and entry["baseline"]:
            raise entry["baseline"].error("a baseline is one SoC's profile. Name that SoC with `soc`.")
        for target in chosen:
            profile = ProfileEntry(route, target, **entry.given("baseline", "prepare", "device", "runs"))
            if (
                profiles.setdefault((route, target.soc, profile.prepare, profile.device), profile)
                is not profile
            ):
                raise entry.error(
                    f"{target.soc.name} has the {route} route twice. Compare options in a matrix."
                )
    return tuple(profiles.values())


def _route(entry: Section, bundle: Bundle | None, default: Route) -> Route:
    route = entry.get("route", default).lower()
    if route not in (routes := get_args(Route)):
        raise entry.error(f"unknown route {route!r}.{did_you_mean(route, routes)} Use {', '.join(routes)}.")
    if entry.get("prepare") == "online" and bundle:
        raise entry["prepare"].error(
            "online prepare cannot go with an FCB, whose contexts are prepared offline. "
            "Set `bundle: false`, or use `prepare: offline`."
        )
    if route != "optrace" and (misplaced := entry.given("prepare", "device", "runs")):
        key = next(iter(misplaced))
        raise entry[key].error(f"{key} belongs to the optrace route, which runs on a device. Remove it.")
    return next(known for known in routes if known == route)  # type: ignore[no-any-return]


def _profiled_targets(entry: Section, route: Route, targets: tuple[Target, ...]) -> list[Target]:
    if entry["soc"]:
        soc = _soc(entry["soc"])
        chosen = [next((target for target in targets if target.soc == soc), Target(soc, soc.vtcm_mb))]
    elif not targets:
        raise entry.error("name the SoC to profile, with `soc` or in `targets`.")
    else:
        chosen = [target for target in targets if route != "hextimate" or target.soc.hextimate] or [
            targets[0]
        ]
    if route == "hextimate":
        with entry["soc"].blamed():
            require_hextimate(chosen[0].soc)
    for target in chosen:
        if route != "hextimate" and target in targets and _with_options(target, entry) != target:
            raise entry.error(
                f"the {route} route profiles {target.soc.name} as built. Set its options in targets."
            )
    return [_with_options(target, entry) for target in chosen]


def _soc(name: Section) -> Soc:
    with name.blamed():
        return find_soc(name.value)


def _target_named(name: Section, targets: tuple[Target, ...]) -> Target:
    soc = _soc(name)
    if target := next((target for target in targets if target.soc == soc), None):
        return target
    raise name.error(f"{soc.name} is not a target. Add it to targets, or remove it here.")


def _with_options(target: Target, entry: Section) -> Target:
    target = replace(target, **entry.given(*OPTIONS))
    if target.vtcm_mb > target.soc.vtcm_mb:
        raise entry["vtcm_mb"].error(
            f"vtcm_mb is {target.vtcm_mb}, but {target.soc.name} has {target.soc.vtcm_mb} MB of VTCM. "
            f"Use {target.soc.vtcm_mb} or less."
        )
    return target


def _refuse_unshareable(entry: Section, soc: Soc) -> None:
    if soc.arch < _FIRST_ARCH_THAT_SHARES:
        raise entry.error(
            f"graphs share weights from v73 on, and {soc.name} is v{soc.arch}. Build one graph for it."
        )
    if entry.get("dlbc"):
        raise entry["dlbc"].error("DLBC cannot go with the weight sharing of several graphs. Remove dlbc.")
