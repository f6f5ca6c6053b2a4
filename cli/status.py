"""`foredraft status`."""

from collections.abc import Iterator
from typing import Annotated, Any

import httpx
import typer
from rich.table import Table

from foredraft.cli.output.terminal import JsonFlag, fail, out, print_json, printable
from foredraft.errors import ForedraftError
from foredraft.results import Acceptance


def _fetch(address: str, app: str | None, api_key: str | None) -> dict[str, Any]:
    if not address.startswith(("http://", "https://")):
        from foredraft.client import Client

        return Client(address, app).status()
    url = f"{address.rstrip('/').removesuffix('/v1')}/foredraft/status"
    try:
        response = httpx.get(
            url, headers={"authorization": f"Bearer {api_key}"} if api_key else {}, timeout=15
        )
        if not response.is_success:
            raise ForedraftError(f"{url} answered {response.status_code}: {response.text[:200]}")
        return {"targets": response.json()["targets"], **response.json()}
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError, TypeError) as error:
        raise ForedraftError(f"no Foredraft status at {url}: {error}") from None


def _table(kind: str, headings: list[str], replicas: list[dict[str, Any]], details: Any) -> Table:
    table = Table(kind, "state", "on", "node", *headings, box=None, pad_edge=False)
    for replica in replicas:
        share = f"{replica['gpus']:g}x " * bool(replica["gpus"])
        place = (
            replica["id"],
            replica["state"].lower(),
            share + replica["hardware"],
            (replica["node"] or "-")[:6],
        )
        answered = "requests" in replica or "ongoing_requests" in replica
        table.add_row(*map(printable, (*place, *(details(replica) if answered else ()))))
    return table


def _target_details(target: dict[str, Any]) -> tuple[Any, ...]:
    counts = Acceptance(target["rounds"], target["proposed"], target["accepted"])
    figures = (f"{counts.mean_accepted_length:.2f}", f"{counts.rate:.0%}") if counts.proposed else ("-", "-")
    return target["ongoing_requests"], *figures, target["drafter"] or "-"


def _drafter_details(drafter: dict[str, Any]) -> tuple[Any, ...]:
    used = f"{drafter['kv_blocks_used'] / drafter['kv_blocks']:.0%}"
    return drafter["requests"], len(drafter["targets"]), used, drafter["evictions"]


def _decisions(report: dict[str, Any]) -> Iterator[str]:
    limits = {
        "batch": "a full batch",
        "tpot": "the TPOT objective",
        "ttft": "the TTFT objective",
        "unreachable": "latency, as even a lone request misses the SLO",
    }
    for target in report["targets"]:
        if "length_reason" in target and report["method"] != "none":
            yield f"{target['id']} proposes {target['proposal_length']}: {target['length_reason']}"
        if (capacity := target.get("capacity")) and capacity["limit"] in limits:
            yield (
                f"{target['id']} is asked for {target['demand_tokens_per_second']:,.0f} of "
                f"{capacity['tokens_per_second']:,.0f} tokens/s, limited at batch {capacity['batch']} by "
                f"{limits[capacity['limit']]}"
            )
    for drafter in report["drafters"]:
        if (overlap := drafter.get("overlap")) and (rounds := overlap["hits"] + overlap["misses"]):
            yield (
                f"{drafter['id']} last drafted ahead for {overlap['fan_out']} outcomes; "
                f"{overlap['hits'] / rounds:.0%} of its proposals were ready"
            )
    for name, decision in report["scaling"].items():
        yield (
            f"{name} wants {decision['replicas']} replica{'s' * (decision['replicas'] != 1)}: "
            f"{decision['reason']}"
        )
    if counts := report["routing"]["requests_by_reason"]:
        reasons = ", ".join(f"{count:,} by {reason}" for reason, count in counts.items())
        yield f"Routed {reasons}; the last by {report['routing']['last']}"


def status(
    address: Annotated[str, typer.Option(help="The Ray cluster, or the application's http:// URL.")] = "auto",
    app: Annotated[str | None, typer.Option(help="Which application, if several are running.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="FOREDRAFT_API_KEY", help="For a URL.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a running application: its replicas, where they are, and what they wait for."""
    try:
        report = _fetch(address, app, api_key)
    except ForedraftError as error:
        fail(error)
    if as_json:
        print_json(report)
        return
    state = ("ready" if report["ready"] else "not ready") + ", rehearsed on the CPU" * report["rehearsal"]
    drafting = f"{report['method']}, {report['placement']}, proposal length {report['proposal_length']}"
    out.print(printable(f"{report['app']}: {state}\n{report['model']} ({drafting})\n"))
    out.print(
        _table(
            "target", ["requests", "tokens/round", "accepted", "drafter"], report["targets"], _target_details
        )
    )
    if report["drafters"]:
        out.print()
        out.print(
            _table(
                "drafter",
                ["requests", "targets", "KV used", "evictions"],
                report["drafters"],
                _drafter_details,
            )
        )
    out.print()
    for line in _decisions(report):
        out.print(printable(line), soft_wrap=True)
    for line in (*(f"ALARM {alarm}" for alarm in report["alarms"]), *report["waiting"], *report["failures"]):
        out.print(printable(line))
