"""The Actions that bring a model from elsewhere: the Hugging Face Hub, or a generator script."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from htpflow.errors import HtpflowError, InputError, ToolError

_HTTP_ADVICE = {
    401: "It does not accept your token: check HF_TOKEN.",
    403: "Access is denied: check the permissions of HF_TOKEN, and any proxy.",
    429: "That is its rate limit: wait, or set HF_TOKEN for a higher one.",
}
_ADVICE = {
    "No such file": " Its folder holds only what model.inputs lists.",
    "No module named": " Install it in htpflow's Python, or list your own module under model.inputs.",
}


def download(repo: str, file: str, revision: str) -> dict[str, Any]:
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    from huggingface_hub import errors, hf_hub_download

    try:
        cached = Path(hf_hub_download(repo, file, revision=revision))
    except (errors.EntryNotFoundError, errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise _hub_error(error, repo, file, revision) from None
    shutil.copyfile(cached, "file")
    return {"commit": cached.parents[len(Path(file).parts) - 1].name}


def _hub_error(error: BaseException, repo: str, file: str, revision: str) -> HtpflowError:
    from huggingface_hub import errors

    # The client reports most failures as a miss in its local cache, with the true one as the cause.
    match error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error:
        case errors.OfflineModeIsEnabled():
            return ToolError(f"{file} of {repo} is not cached, and HF_HUB_OFFLINE is set. Unset it.")
        case errors.GatedRepoError():
            return InputError(
                f"the hub's {repo} is gated. Accept its terms on its page, and set HF_TOKEN to a token of "
                "that account."
            )
        case errors.DisabledRepoError():
            return InputError(f"the hub has disabled {repo}. Use another copy of the model.")
        case errors.RevisionNotFoundError():
            return InputError(f"the hub's {repo} has no revision {revision!r}. Check `revision`.")
        case errors.EntryNotFoundError():
            return InputError(f"the hub's {repo} has no file {file!r} at {revision}. Check `file`.")
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return InputError(f"the hub has no repository {repo!r} for you. Check the name, or set HF_TOKEN.")
        case errors.HfHubHTTPError(response=response):
            advice = _HTTP_ADVICE.get(response.status_code, "Try again later.")
            return ToolError(f"the hub answered {response.status_code} for {file} of {repo}. {advice}")
        case errors.FileMetadataError():
            return ToolError(
                f"the answer for {file} of {repo} is not a hub's. Check HF_ENDPOINT and any proxy."
            )
    return ToolError(f"the hub cannot be reached for {file} of {repo}. Check the network and run again.")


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
