"""What stands in the way of applying another group's `export` here, found before anything is changed."""

from control.cli.client import Client
from control.cli.plan import Plan, Step
from control.cli.views import image_path


def image_name(step: Step) -> dict[str, str]:
    return dict(zip(("pool", "rados_namespace", "image"), step.image, strict=True))


def plan_take_overs(client: Client, plan: Plan, allowed: bool) -> None:
    """Only the namespace with the mark's own UUID can succeed it."""
    reply = client.call("list_foreign_exports", images=[image_name(step) for step in plan.additions])
    additions: dict[tuple[str, ...], list[Step]] = {}
    for step in plan.additions:
        additions.setdefault(step.image, []).append(step)
    take_overs = []
    for export in reply.exports:
        image = export.image.pool, export.image.rados_namespace, export.image.image
        steps, what = additions[image], f"image {image_path(*image)}"
        heir = next((step for step in steps if (step.fields["uuid"] or "").lower() == export.uuid.lower()), None)
        if heir and allowed and not export.watchers:
            text, fields = f"take {what} over from group {export.group!r}", {"image": export.image, "uuid": export.uuid}
            take_overs.append(Step("~", heir.subsystem, text, "take_over_image", fields))
        elif not all(step.fields["force"] for step in steps):
            advice = "If that group is gone for good, give --take-over"
            if not heir:
                advice = f"To succeed that namespace, give this one its uuid, {export.uuid}"
            elif export.watchers:
                advice = f"It is open at {', '.join(export.watchers)}: stop that group, and wait 30 s"
            plan.conflicts.append(
                f"{steps[0].subsystem}: {what} is exported by gateway group {export.group!r}. {advice}"
            )
    if reply.status:
        plan.notes.append(f"Other groups' export marks were not checked: {reply.error_message.splitlines()[0]}")
    # Before any addition, after which this group's gateways have the image open.
    plan.changes[:0] = {(str(step), step.fields["uuid"]): step for step in take_overs}.values()


def check_placement(client: Client, plan: Plan) -> None:
    placed = [step for step in plan.additions if step.fields["anagrpid"] or step.fields["location"]]
    gateways = client.require("get_status").gateways if placed else []
    for step in placed:
        for setting, wanted in ("load_balancing_group", step.fields["anagrpid"]), ("location", step.fields["location"]):
            if wanted and all(getattr(gateway, setting) != wanted for gateway in gateways):
                plan.conflicts.append(f"{step.subsystem}: {step.text}: no gateway has {setting} {wanted}")
