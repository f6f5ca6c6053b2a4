"""Run the benchmarks one after another, and print one report of them all.

A benchmark that fails does not stop the others, but the whole run then fails. Options that are not listed
here go to each benchmark, so they suit a run of one.
"""

import argparse
import json
import subprocess
import sys
import time

from foredraft.cli.output.terminal import err, print_json

WITH_EDITS = ("peer", "lookup", "foresight")
WITH_PROMPTS = (
    *("peer", "lookup", "speed", "steering", "overlap", "bare", "gpu_start", "release", "drafts"),
    *("learning", "sampling"),
)
BY_DEFAULT = (
    *("limits", "peer", "lookup", "foresight", "steering", "speed", "drafts", "overlap", "bare", "gpu_start"),
    *("gateway", "step_loop", "transport", "scaling", "tracing", "traces", "eight_bit"),
)
ONLY_IF_NAMED = ("release", "gpu_kernels", "fleet", "admission", "learning", "sampling")
PEER_OPTIONS = ("--peer", "--edit-peer", "--crowd-peer", "--crowd-edit-peer")


def run(name: str, arguments: list[str]) -> dict[str, object]:
    """Run one benchmark, and return its results or its exit code, with the minutes that it took."""
    err.print(f"Running {name}.")
    began = time.monotonic()
    command = [sys.executable, "-m", f"benchmarks.{name}", *arguments]
    finished = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    minutes = round((time.monotonic() - began) / 60, 1)
    if finished.returncode:
        return {"minutes": minutes, "failed": finished.returncode}
    results = last_document(finished.stdout)
    err.print(f"{name}: {json.dumps(results)}", markup=False, soft_wrap=True)
    return {"minutes": minutes, "results": results}


def last_document(output: str) -> object:
    """Return the JSON that a benchmark printed last. Its engines may have logged before that, and after."""
    lines = output.splitlines()
    start = max(index for index, line in enumerate(lines) if line in ("{", "["))
    document, _ = json.JSONDecoder().raw_decode("\n".join(lines[start:]))
    return document


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", nargs="*", default=[], choices=(*BY_DEFAULT, *ONLY_IF_NAMED))
    parser.add_argument("--prompt-files", nargs="*", default=[])
    parser.add_argument("--edits", nargs="?")
    for option in PEER_OPTIONS:
        parser.add_argument(option, nargs="*", default=[], dest=option, metavar="URL")
    options, passed_on = parser.parse_known_args()
    peers = [f"{option}={url}" for option in PEER_OPTIONS for url in getattr(options, option)]

    report = {}
    for name in options.only or [name for name in BY_DEFAULT if peers or name != "peer"]:
        arguments = list(options.prompt_files) if name in WITH_PROMPTS else []
        if name in WITH_EDITS and options.edits:
            arguments.append(f"--edits={options.edits}")
        if name == "peer":
            arguments += peers
        report[name] = run(name, [*arguments, *(word for word in passed_on if word != "--")])
    print_json(report)
    failed = [name for name, outcome in report.items() if "failed" in outcome]
    if failed:
        raise SystemExit(f"These benchmarks failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
