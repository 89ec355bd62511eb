"""The operator's commands for a federation across hosts."""

import signal
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypedDict

import typer

import tppr
from tppr.cli import options
from tppr.cli.display import print_result, print_wide
from tppr.cli.models import print_model
from tppr.cli.options import Style, argument, flag
from tppr.cli.tables import scores_headline, scores_tables, threshold_summary

if TYPE_CHECKING:
    from tppr.deployment.operator.coordinator import Coordinator
    from tppr.deployment.operator.folder import FederationFolder

Federation = Annotated[Path, argument("FEDERATION", "The operator's folder.")]


class Steps(TypedDict, total=False):
    timeout: Annotated[
        int, flag("SECONDS", "That a site may take without progress: 900.", min=1, max=7 * 86400)
    ]
    quorum: Annotated[int, flag("N", "Sites that must answer. By default, over half.", min=1)]
    masked: options.Masked


class Certificate(TypedDict, total=False):
    certificate: Annotated[Path, flag("FILE", "The organisation's certificate and chain, as PEM.")]
    key: Annotated[Path, flag("FILE", "That certificate's private key.")]
    authority: Annotated[Path, flag("FILE", "The root certificate that the sites are to trust.")]


@contextmanager
def until_stopped() -> Iterator[None]:
    """For a service, Ctrl-C and SIGTERM are the ordinary way to end."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _federation(folder: Path) -> "FederationFolder":
    from tppr.deployment.operator.folder import FederationFolder

    return FederationFolder(folder)


def _coordinating(home: "FederationFolder", steps: Steps) -> "AbstractContextManager[Coordinator]":
    from tppr.deployment.flower.superlink import coordinating
    from tppr.deployment.operator.coordinator import Rules

    timeout = steps.get("timeout", Rules.timeout)
    patience = min(Rules.patience, timeout / 4)
    return coordinating(home, Rules(timeout, steps.get("quorum"), steps.get("masked"), patience))


def create(
    folder: Federation,
    host: Annotated[str, flag("NAME", "The DNS name or IP address that the sites will dial.")],
    brought: Certificate,
    port: Annotated[int, flag("N", "The port that they will dial.", min=1, max=65535)] = 8443,
) -> None:
    """Make the certificates, and the invitation for the sites."""
    from tppr.deployment.operator.folder import FederationFolder

    invitation = FederationFolder.create(folder, host, port, **brought).invitation
    print_wide(f"Send {folder / 'invitation.json'} to each site.")
    print_wide(f"The federation's fingerprint: {invitation.fingerprint}")


def renew(
    folder: Federation,
    brought: Certificate,
    host: Annotated[str | None, flag("NAME", "Another name or address to dial.")] = None,
    port: Annotated[int | None, flag("N", "Or port.", min=1, max=65535)] = None,
    order_key: Annotated[
        bool, typer.Option("--order-key", help="Replace the key that signs orders instead.")
    ] = False,
) -> None:
    """Replace the server's certificate. The model and the admitted sites stay."""
    home = _federation(folder)
    before = home.invitation.fingerprint
    if not order_key or brought or host or port:
        home.renew_certificate(host, port, **brought)
        print_wide("The certificate is in use from the next 'tppr federation start'.")
    if order_key or home.invitation.order_key is None:
        home.renew_order_key()
    if home.invitation.fingerprint == before:
        print_wide("The sites need to do nothing.")
        return
    print_wide(f"Send {folder / 'invitation.json'} to each site, for: tppr site trust SITE FILE")
    print_wide(f"The federation's fingerprint: {home.invitation.fingerprint}")


def start(
    folder: Federation,
    listen: Annotated[
        str | None, flag("ADDRESS", "Where nginx listens. By default, on all of this host's.")
    ] = None,
) -> None:
    """Run Flower's SuperLink behind nginx, until stopped."""
    with until_stopped():
        from tppr.deployment.flower import hosting

        hosting.serve(_federation(folder), listen)


def admit(
    folder: Federation, request: Annotated[Path, argument("REQUEST", "The site's request.json.")]
) -> None:
    """Let a site in. It takes part from the next lesson."""
    from tppr.deployment.flower import hosting
    from tppr.deployment.protocol.membership import Request, read_document

    hosting.admit(_federation(folder), admitted := read_document(Request, request))
    print_wide(f"Admitted '{admitted.name}'. The site's fingerprint: {admitted.fingerprint}")


def revoke(folder: Federation, name: Annotated[str, argument("NAME", "The site.")]) -> None:
    """Shut a site out. What it has taught stays in the model."""
    from tppr.deployment.flower import hosting

    hosting.revoke(_federation(folder), name)
    print_wide(f"Revoked '{name}'.")


def sites(folder: Federation, style: Style = "table") -> None:
    """List the sites, and whether each is online."""
    from tppr.deployment.flower import hosting

    found = hosting.list_sites(_federation(folder))
    lines = [f"{site.status:8} {site.fingerprint}  {site.name}" for site in found]
    print_result(found, style, "\n".join(lines) or "No site is admitted yet.")


def learn(
    folder: Federation,
    settings: options.LessonSettings,
    steps: Steps,
    epsilon: options.Epsilon = None,
    delta: options.Delta = None,
    class_names: options.ClassNames = None,
) -> None:
    """Teach the model the sites' new images, and send it to every site.

    The settings are those of tppr learn. After an interruption, the same command resumes.
    """
    from tppr.deployment.operator import lessons

    given, home = options.given_settings(**settings), _federation(folder)
    with _coordinating(home, steps) as coordinator:
        lessons.learn(home.model, coordinator, given, epsilon, delta, class_names)
    print_model(tppr.info(home.model))


def evaluate(folder: Federation, steps: Steps, style: Style = "table") -> None:
    """Show the accuracy on the sites' held-out images, which stay where they are."""
    from tppr.deployment.operator import evaluation

    home = _federation(folder)
    with _coordinating(home, steps) as coordinator:
        result = evaluation.evaluate(home.model, coordinator)
    print_result(result, style, scores_headline(result), *scores_tables(result, result.per_site))


def threshold(
    folder: Federation, miss_at_most: options.MissAtMost, steps: Steps, style: Style = "table"
) -> None:
    """Set the defect score from which the model rejects, on the sites' held-out images."""
    from tppr.deployment.operator import evaluation

    home = _federation(folder)
    with _coordinating(home, steps) as coordinator:
        found = evaluation.threshold(home.model, coordinator, miss_at_most)
    print_result(found, style, threshold_summary(found))


COMMANDS = create, renew, start, admit, revoke, sites, learn, evaluate, threshold
