"""The Actions that bring a model from elsewhere: the Hugging Face Hub, or a generator script."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from htpflow.errors import InputError, ToolError

_ADVICE = {
    "No such file": " Its folder holds only what model.inputs lists.",
    "No module named": " Install it in htpflow's Python, or list your own module under model.inputs.",
}


def download(repo: str, file: str, revision: str) -> dict[str, Any]:
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    from huggingface_hub import errors, hf_hub_download

    try:
        cached = Path(hf_hub_download(repo, file, revision=revision))
    except errors.LocalEntryNotFoundError:
        raise ToolError(
            f"the hub cannot be reached for {file} of {repo}. Check the network and run again."
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(f"the hub's {repo} has no revision {revision!r}. Check `revision`.") from None
    except errors.EntryNotFoundError:
        raise InputError(f"the hub's {repo} has no file {file!r} at {revision}. Check `file`.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"the hub has no repository {repo!r} for you. Check the name, or set HF_TOKEN."
        ) from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        raise ToolError(
            f"the hub answered {status} for {file} of {repo}. Check the name, or try again."
        ) from None
    shutil.copyfile(cached, "file")
    return {"commit": cached.parents[len(Path(file).parts) - 1].name}


def generate(script: str, args: list[str], label: str) -> dict[str, Any]:
    """Run the script among copies of its inputs, so that it sees neither the originals nor their folder."""
    folder = Path("made")
    shutil.copytree("given", folder, copy_function=shutil.copyfile)
    given = {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}
    done = subprocess.run(
        [sys.executable, "-B", script, *args], cwd=folder, stderr=subprocess.PIPE, check=False
    )
    complaints = done.stderr.decode(errors="replace")
    sys.stderr.write(complaints)
    if done.returncode:
        last = complaints.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        advice = "".join(text for symptom, text in _ADVICE.items() if symptom in last)
        raise (InputError if done.returncode > 0 else ToolError)(
            f"{label} failed: {last.rstrip('.')}.{advice}"
        )
    for path, modified in given.items():
        if path.is_file() and path.stat().st_mtime_ns == modified:
            path.unlink()
    return {}
