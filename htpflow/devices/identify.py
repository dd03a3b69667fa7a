"""From what a device says about itself to a row of the SoC table."""

import re

from htpflow.spec.socs import Soc, all_socs

# The kernel's numbers in /sys/devices/soc0/soc_id. They are not QNN's ids.
_KERNEL_IDS = {
    "SM8350": "415 439",
    "SM8325": "501",
    "SM7350": "450",
    "SM7325": "475",
    "SM7315": "515",
    "QCS6490": "497 498",
    "SC8280X": "435",
    "SM8450": "457 482",
    "SM8475": "530",
    "SM7450": "506",
    "SM7475": "591",
    "SXR2230P": "549",
    "SM8550": "519 536 600 601",
    "QCS8550": "603 604 668 688",
    "SM8635": "614",
    "SM7675": "632",
    "SM7550": "608 644 687",
    "SM6450": "537",
    "QCS6690": "657 658",
    "SC8380XP": "538",
    "QCS9100": "667 676",
    "SSG2115P": "554",
    "SSG2125P": "579",
    "SXR1230P": "525",
    "SM8650": "557 577 696",
    "QCS8300": "674 675",
    "SM8750": "618 639",
    "SM8850": "660",
    "SM8845": "685",
    "SA8797": "648 689 690",
    "SM8975": "707",
}


def identify(model: str, kernel_id: str) -> Soc | None:
    """`model` is the property ro.soc.model, which may end in a variant ("SM8650P") or be empty."""
    by_name = {name: soc for soc in all_socs() for name in (soc.name, *soc.aliases)}
    model = model.strip().upper()
    by_number = (name for name, ids in _KERNEL_IDS.items() if kernel_id.strip() in ids.split())
    names = (model, re.sub(r"(?<=[0-9])[A-Z-]+$", "", model), *by_number)
    return next((by_name[name] for name in names if name in by_name), None)
