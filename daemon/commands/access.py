"""Commands that give and take away access."""

from pathlib import Path

import click

from interlock.artifacts.errors import BadConfig
from interlock.daemon.commands import a_path, app, config_option, reason_option, slot_argument
from interlock.daemon.commands.operate import call

out_option = click.option("--out", type=a_path(file_okay=False), required=True, help="The folder to write.")


@app.command()
@slot_argument
@click.argument("name")
@out_option
@config_option
@click.option("--url", help="The daemon's address, as the controller sees it.")
def enroll(slot: str, name: str, out: Path, config: Path | None, url: str | None) -> None:
    """Give a controller its config, trust root and token. The token is for this slot alone."""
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
    click.echo(f"wrote {path}; copy the folder to the machine, and keep its token private")


@app.command()
@click.argument("name")
@out_option
@config_option
def enroll_reader(name: str, out: Path, config: Path | None) -> None:
    """Give Prometheus or a person a read-only token. Off loopback, /metrics and the pages need one."""
    from interlock.controller.durable import write_atomically

    out.mkdir(parents=True, exist_ok=True)
    grant = call(config, "/enroll", slot="", name=name, url=None)
    write_atomically(out / "token", grant["token"].encode(), 0o600)
    if grant["certificate"]:
        write_atomically(out / "daemon.pem", grant["certificate"].encode())
    click.echo(f"wrote {out / 'token'}")


@app.command()
@click.argument("name")
@reason_option
@config_option
@click.option("--slot", default="", help="The controller's slot. Leave it out for a reader.")
def revoke(name: str, reason: str, config: Path | None, slot: str) -> None:
    """Stop a token from working."""
    call(config, "/revoke", slot=slot, name=name, reason=reason)
    click.echo(f"{name} is revoked")
