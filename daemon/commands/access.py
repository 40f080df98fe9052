"""Commands that give and take away access."""

from pathlib import Path
from typing import Annotated

import typer

from interlock.artifacts.errors import BadConfig
from interlock.daemon.commands import Config, SlotName, app
from interlock.daemon.commands.operate import Reason, call

Name = Annotated[str, typer.Argument(metavar="NAME")]
Out = Annotated[Path, typer.Option(file_okay=False, help="The folder to write.")]


@app.command()
def enroll(
    slot: SlotName,
    name: Name,
    out: Out,
    config: Config = None,
    url: Annotated[str | None, typer.Option(help="The daemon's address, as the controller sees it.")] = None,
) -> None:
    """Give a controller its controller.yaml, the trust root and a token for this slot alone."""
    from interlock.controller.config import BadControllerConfig, write_enrolment
    from interlock.controller.signature import Signature

    out.mkdir(parents=True, exist_ok=True)
    grant = call(config, "/enroll", slot=slot, name=name, url=url)
    try:
        path = write_enrolment(
            out,
            slot=slot,
            name=name,
            url=grant["url"],
            token=grant["token"],
            trust_root=grant["root"].encode(),
            signature=Signature.from_json(grant["signature"]),
            certificate=grant["certificate"] and grant["certificate"].encode(),
        )
    except BadControllerConfig as error:
        raise BadConfig(str(error)) from None
    typer.echo(f"wrote {path}; copy the folder to the machine, and keep its token private")


@app.command("enroll-reader")
def enroll_reader(name: Name, out: Out, config: Config = None) -> None:
    """Give Prometheus or a person a read-only token for /metrics and the pages. Needed off loopback."""
    from interlock.controller.durable import write_atomically

    out.mkdir(parents=True, exist_ok=True)
    grant = call(config, "/enroll", slot="", name=name, url=None)
    write_atomically(out / "token", grant["token"].encode(), 0o600)
    if grant["certificate"]:
        write_atomically(out / "daemon.pem", grant["certificate"].encode())
    typer.echo(f"wrote {out / 'token'}")


@app.command()
def revoke(
    name: Name,
    reason: Reason,
    config: Config = None,
    slot: Annotated[str, typer.Option(help="The controller's slot. Leave it out for a reader.")] = "",
) -> None:
    """Stop a token from working."""
    call(config, "/revoke", slot=slot, name=name, reason=reason)
    typer.echo(f"{name} is revoked")
