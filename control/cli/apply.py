"""`apply`: shows what a YAML file would change, and changes it."""

import errno
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

from control.cli import document, recovery, schema
from control.cli.client import Client, Refused
from control.cli.output import Output
from control.cli.plan import ONLY_FOR_NEW_IMAGES, Plan, Step
from control.cli.progress import progress_bar
from control.cli.schema import Entry
from control.cli.views import image_path


def _with_progress(steps: list[Step]) -> Iterator[Step]:
    with progress_bar() as show:
        for done, step in enumerate(steps):
            show(done / len(steps), f"{done}/{len(steps)}")
            yield step


def _send(client: Client, step: Step, last_nsid: int) -> Any:
    if step.rpc != "namespace_add":
        return client.call(
            step.rpc, **step.fields | ({"nsid": last_nsid} if step.fields.get("nsid", 0) is None else {})
        )
    # An image that exists is exported as it is, whatever its size; a missing one is created if the plan says so.
    reply = client.call(step.rpc, **step.fields | ONLY_FOR_NEW_IMAGES)
    missing = reply.status in (errno.ENOENT, errno.ENODEV)
    return client.call(step.rpc, **step.fields) if missing and step.fields["create_image"] else reply


def _execute(client: Client, out: Output, steps: list[Step]) -> None:
    warnings, last_nsid = [], 0
    for done, step in enumerate(_with_progress(steps)):
        reply = _send(client, step, last_nsid)
        if reply.status:
            advice = f"Stopped after {done} of {len(steps)} changes. Once that is put right, apply again for the rest."
            raise Refused(reply.status, f"Failed: {step}\n{reply.error_message}\n{advice}")
        last_nsid = getattr(reply, "nsid", last_nsid)
        warnings += [reply.error_message] if reply.error_message else []
    for warning in warnings:
        out.warning(warning)


def _report(out: Output, plan: Plan, dry_run: bool) -> None:
    notes = list(plan.notes)
    if plan.unnamed:
        notes.append(f"Objects that the file does not name: {plan.unnamed}. They stay; --prune deletes them.")
    if plan.uncompared_keys:
        notes.append(f"Keys that are set already and cannot be compared: {plan.uncompared_keys}. See --rekey.")
    if out.is_text:
        out.line("\n".join(map(str, plan.steps)) or "Nothing to change")
        for note in notes:
            out.warning(note)
    else:
        changes = [{"sign": step.sign, "subsystem": step.subsystem, "change": step.text} for step in plan.steps]
        out.data({"dry_run": dry_run, "changes": changes, "notes": notes})


def _make_plan(client: Client, args: Namespace, wanted: list[Entry]) -> Plan:
    present = document.fetch(client)
    new_plan = partial(
        Plan, args.prune, args.rekey, args.i_am_sure, args.create_blank_images, args.allow_unadmitted_hosts
    )
    plan = new_plan().compare(wanted, present)
    if not plan.additions:
        return plan
    images = [recovery.image_name(step) for step in plan.additions]
    reply = client.call("list_missing_images", images=images)
    if reply.status:  # The first release lacks this call.
        return plan
    missing = {image_path(each.pool, each.rados_namespace, each.image) for each in reply.images}
    plan = new_plan(missing).compare(wanted, present)
    recovery.check_placement(client, plan)
    recovery.plan_take_overs(client, plan, args.take_over)
    return plan


def run(client: Client, out: Output, args: Namespace) -> int:
    wanted = schema.load(args.file)
    plan = _make_plan(client, args, wanted)
    if plan.conflicts:
        raise Refused(errno.EINVAL, "\n".join([*plan.conflicts, "Nothing was changed."]))
    _report(out, plan, args.dry_run)
    if not plan.steps:
        return 0
    if not args.dry_run:
        _execute(client, out, plan.steps)
        if plan.additions:
            # An image that existed may lack the size or the flag that a new one gets.
            rest = Plan(allow_unadmitted_hosts=True).compare(wanted, document.fetch(client)).steps
            if rest and out.is_text:
                out.line("\n".join(map(str, rest)))
            _execute(client, out, rest)
    if out.is_text:
        out.line(f"Changes {'to make' if args.dry_run else 'made'}: {len(plan.steps)}")
    return 0
