"""Commands for a federation across hosts: the operator's, and a site's."""

import json
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import tppr
from tppr.cli import options
from tppr.cli.models import FORMAT, print_model
from tppr.cli.options import flag
from tppr.text import printable

if TYPE_CHECKING:
    from tppr.deployment.operator.folder import FederationFolder

federation = typer.Typer(no_args_is_help=True, help="Run a federation across hosts.")
site = typer.Typer(no_args_is_help=True, help="Take part in such a federation.")

Federation = Annotated[Path, typer.Argument(metavar="FEDERATION", help="The operator's folder.")]
Site = Annotated[Path, typer.Argument(metavar="SITE", help="The site's folder of keys and state.")]
Style = Annotated[Literal["table", "json"], FORMAT]
Timeout = Annotated[
    int, typer.Option(metavar="SECONDS", min=1, max=7 * 86400, help="For a site's every step.")
]
Quorum = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, help="Sites that must answer.", show_default="over half"),
]
Masked = Annotated[bool, typer.Option("--masked", help="Let the server see only the sites' total.")]

_TIMEOUT = 900


@contextmanager
def _until_stopped() -> Iterator[None]:
    """For a service, Ctrl-C and SIGTERM are the ordinary way to end."""
    from tppr.cli.display import showing_progress

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with showing_progress(), suppress(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _federation(folder: Path) -> "FederationFolder":
    from tppr.deployment.operator.folder import FederationFolder

    return FederationFolder(folder)


def _say(text: str) -> None:
    typer.echo(printable(text))


@federation.command("create")
def create_federation(
    folder: Federation,
    host: Annotated[str, flag("NAME", "The DNS name or IP address that the sites will dial.")],
    port: Annotated[int, typer.Option(metavar="N", min=1, max=65535, help="And the port.")] = 8443,
) -> None:
    """Make the certificates, and the invitation for the sites."""
    from tppr.deployment.operator.folder import FederationFolder

    invitation = FederationFolder.create(folder, host, port).invitation
    _say(f"Send {folder / 'invitation.json'} to each site.")
    _say(f"The federation's fingerprint: {invitation.fingerprint}")


@federation.command()
def start(
    folder: Federation,
    listen: Annotated[
        str | None, flag("ADDRESS", "Where nginx listens. By default, on all of this host's.")
    ] = None,
) -> None:
    """Run Flower's SuperLink behind nginx, until stopped."""
    with _until_stopped():
        from tppr.deployment.flower import hosting

        hosting.serve(_federation(folder), listen)


@federation.command()
def admit(
    folder: Federation,
    request: Annotated[Path, typer.Argument(metavar="REQUEST", help="The site's request.json.")],
) -> None:
    """Let a site in. It takes part from the next task."""
    from tppr.cli.display import showing_progress
    from tppr.deployment.flower import hosting

    with showing_progress():
        admitted = hosting.admit(_federation(folder), request)
    _say(f"Admitted '{admitted.name}'. The site's fingerprint: {admitted.fingerprint}")


@federation.command()
def revoke(
    folder: Federation, name: Annotated[str, typer.Argument(metavar="NAME", help="The site.")]
) -> None:
    """Shut a site out. What it has taught stays in the model."""
    from tppr.cli.display import showing_progress
    from tppr.deployment.flower import hosting

    with showing_progress():
        hosting.revoke(_federation(folder), name)
    _say(f"Revoked '{name}'.")


@federation.command()
def sites(folder: Federation, style: Style = "table") -> None:
    """List the sites, and whether each is online."""
    from tppr.deployment.flower import hosting

    found = hosting.list_sites(_federation(folder))
    if style == "json":
        typer.echo(json.dumps(list(map(asdict, found)), indent=2))
        return
    for own in found:
        _say(f"{own.status:8} {own.fingerprint}  {own.name}")
    if not found:
        _say("No site is admitted yet.")


@federation.command()
def learn(
    folder: Federation,
    preset: options.LessonPreset = None,
    method: options.Method = None,
    backbone: options.Backbone = None,
    image_size: options.ImageSize = None,
    rounds: options.Rounds = None,
    seed: options.Seed = None,
    device: options.Device = None,
    window: options.Window = None,
    assignments: options.Assignments = None,
    timeout: Timeout = _TIMEOUT,
    quorum: Quorum = None,
    masked: Masked = False,
) -> None:
    """Teach the model the sites' new images, and send it to every site.

    The settings are those of tppr learn. After an interruption, the same command resumes.
    """
    from tppr.cli.display import showing_progress
    from tppr.deployment.flower.superlink import coordinating
    from tppr.deployment.operator.coordinator import Rules
    from tppr.lessons import across_hosts

    settings = options.given_settings(
        assignments,
        preset=preset,
        method=method,
        backbone=backbone,
        image_size=image_size,
        rounds=rounds,
        seed=seed,
        device=device,
        window=window,
    )
    home, rules = _federation(folder), Rules(timeout, quorum, masked)
    with showing_progress(), coordinating(home, rules) as coordinator:
        across_hosts.learn(home.model, coordinator, settings)
    print_model(tppr.info(home.model))


@federation.command()
def evaluate(
    folder: Federation,
    style: Style = "table",
    timeout: Timeout = _TIMEOUT,
    quorum: Quorum = None,
    masked: Masked = False,
) -> None:
    """Show the accuracy on the sites' held-out images, which stay where they are."""
    from tppr.cli.display import plain_console, showing_progress
    from tppr.cli.tables import scores_table
    from tppr.deployment.flower.superlink import coordinating
    from tppr.deployment.operator.coordinator import Rules
    from tppr.inference import across_hosts

    home, rules = _federation(folder), Rules(timeout, quorum, masked)
    with showing_progress(), coordinating(home, rules) as coordinator:
        result = across_hosts.evaluate(home.model, coordinator)
    if style == "json":
        typer.echo(json.dumps(asdict(result), indent=2))
        return
    _say(f"Accuracy: {result.accuracy:.1f} % of {result.images} images")
    for heading, scores in {"Class": result.per_class, "Site": result.per_site}.items():
        if scores:
            plain_console().print(scores_table(heading, scores))


@site.command("create")
def create_site(
    folder: Site,
    invitation: Annotated[Path, flag("FILE", "The operator's invitation.json.")],
    name: Annotated[str | None, flag("TEXT", "The site's name. By default, its folder's.")] = None,
) -> None:
    """Make the site's keys, and its request to be admitted."""
    from tppr.deployment.site.folder import SiteFolder

    made = SiteFolder.create(folder, invitation, folder.resolve().name if name is None else name)
    _say(f"Send {folder / 'request.json'} to the operator of {made.invitation.address}.")
    _say(f"The federation's fingerprint: {made.invitation.fingerprint}")
    _say(f"The site's fingerprint: {made.request.fingerprint}")


@site.command()
def withdraw(
    folder: Site,
    cancel: Annotated[bool, typer.Option("--cancel", help="Take part again.")] = False,
) -> None:
    """Bring no more images, and have all that this site gave taken out of the model."""
    from tppr.deployment.site.folder import SiteFolder

    SiteFolder(folder).withdraws = not cancel
    _say(
        "This site takes part again."
        if cancel
        else "The operator's next 'tppr federation learn' takes this site's part out of the model, "
        "and sees that part unmasked. Keep 'tppr site join' running until then."
    )


@site.command()
def join(
    folder: Site,
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="The site's images, read anew for each task.")
    ],
    held_out: Annotated[str | None, flag("SOURCE", "Other images, to evaluate on.")] = None,
    backbone: Annotated[
        str | None, flag("NAME_OR_FOLDER", "Where this host has the federation's backbone.")
    ] = None,
    device: options.Device = None,
    min_count: Annotated[
        int, typer.Option(metavar="N", min=1, help="Withhold classes of fewer new images.")
    ] = 1,
    read: options.Read = None,
) -> None:
    """Take part in every task, until stopped. The model arrives in SITE/model."""
    with _until_stopped():
        from tppr.deployment.flower import supernode
        from tppr.deployment.site.folder import SiteFolder
        from tppr.deployment.site.worker import SiteOptions, SiteWorker
        from tppr.inference.across_hosts import score_at_site

        home = SiteFolder(folder)
        own = SiteOptions(
            source, held_out, backbone, device or "auto", min_count, options.given_read(read)
        )
        own.check()
        supernode.attend(home, SiteWorker(home, own, score_at_site).handle)
