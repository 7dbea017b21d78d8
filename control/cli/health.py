"""What is wrong, as text: `status`, `health` and `doctor`."""

from argparse import Namespace
from typing import Any

from control.api.proto import operations_pb2 as pb
from control.cli.client import Client, Refused
from control.cli.output import Output, as_dict
from control.cli.table import Column
from control.cli.values import endpoint

# By exit code, as monitoring plugins have them.
_HEALTHS = ("ok", "warning", "error")
# The roster of a gateway that has no peers is read once a second.
_OLD_SEC = 2


def age_warning(age_sec: float) -> list[str]:
    """A line, if what the gateway knows is old."""
    warning = (
        f"Ceph has not answered for {age_sec:.0f} s: the configuration and the news of other gateways are that old."
    )
    return [warning] if age_sec >= _OLD_SEC else []


def _severity(problem: Any) -> str:
    # The first release gives none.
    return str(problem.severity or "warning")


def doctor(out: Output, args: Namespace, reply: Any) -> None:
    for line in age_warning(reply.age_seconds):
        out.line(line)
    for finding in reply.findings:
        out.line(f"{finding.kind}: {finding.observation}\n    {finding.advice}")
    if not reply.findings:
        out.line("Nothing found. Saturation shows only under load.")


def status(out: Output, args: Namespace, reply: Any) -> None:
    heading = (
        f"Group {reply.group or '(unnamed)'}: {'DEGRADED' if reply.problems else 'healthy'}. "
        f"Subsystems: {reply.subsystems}, namespaces: {reply.namespaces}, hosts: {reply.hosts}"
    )
    out.line("\n".join([heading, *age_warning(reply.age_seconds)]))
    gateways = [
        Column("Name", lambda row: f"{row.name} *" if row.answering else row.name, 0),
        Column("Host", "host_name", 1),
        Column("Address", lambda row: endpoint(row.addr, row.port), 2),
        Column("State", "state"),
        Column("LB group", "load_balancing_group"),
        Column("Namespaces", "namespaces_served"),
    ]
    if any(each.location for each in reply.gateways):
        gateways.append(Column("Location", "location"))
    out.table("Gateways (* answered)", gateways, reply.gateways, "No gateways")
    out.line("\n".join(["Problems:", *map(_describe, reply.problems)]) if reply.problems else "No problems")


def _describe(problem: Any) -> str:
    """Not a row of a table, which would leave a reason a few columns of a terminal."""
    where = f" on {problem.gateway}" if problem.gateway not in ("", problem.object) else ""
    age = f", for {problem.age_seconds} s" if problem.HasField("age_seconds") else ""
    return f"[{_severity(problem)}] {problem.kind} {problem.object}{where}{age}\n    {problem.reason}"


def run(client: Client, out: Output, args: Namespace) -> int:
    """`health`. A gateway that gives no answer is an error like any other, so the exit code is never an errno."""
    try:
        reply = client.require("get_status")
    except Refused as refusal:
        unreachable = {"kind": "unreachable", "object": client.target, "reason": str(refusal), "severity": "error"}
        reply = pb.group_status(problems=[unreachable])
    problems = [each for each in reply.problems if each.kind not in args.ignore]
    code = max((_HEALTHS.index(_severity(each)) for each in problems), default=0)
    if out.is_text:
        out.line("\n".join([_HEALTHS[code].upper(), *age_warning(reply.age_seconds), *map(_describe, problems)]))
    else:
        out.data({"health": _HEALTHS[code], "age_seconds": reply.age_seconds, "problems": list(map(as_dict, problems))})
    return code
