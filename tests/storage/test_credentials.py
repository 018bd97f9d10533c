"""Where keys come from, and that no secret is ever shown.

A client that could ask for a role is only made and looked at. It sends no request.
"""

import pickle
import subprocess
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
from typer.testing import CliRunner

import framefeed as ff
from framefeed.cli.main import app
from framefeed.storage import paths
from framefeed.storage.clients import make_client
from framefeed.storage.file import File
from support.servers import KEY, SECRET
from support.servers.faulty import Server
from tests.storage.replies import HUSH, all_that_is_said
from tests.support import assert_same, load, noise, saved

VALUES = noise((40, 1000))
NOWHERE = "http://127.0.0.1:1"
PLACES = {
    "s3": {"endpoint": NOWHERE},
    "gs": {"base_url": NOWHERE},
    "az": {"endpoint": NOWHERE, "account_name": "dummy"},
}
IMPATIENT = {"max_retries": 1, "init_backoff": 0.001, "max_backoff": 0.01, "read_timeout": "300ms"}


def config_of(scheme, **options):
    return make_client(f"{scheme}://bucket", PLACES[scheme] | options).store.config


@pytest.mark.parametrize("scheme", PLACES)
def test_a_role_is_left_to_be_asked_for_only_on_request(scheme):
    for options in ({}, {"skip_signature": False}, {"instance_role": "false"}):
        assert config_of(scheme, **options)["skip_signature"] == "true"
    assert "skip_signature" not in config_of(scheme, instance_role=True)


@pytest.mark.parametrize(
    ("scheme", "variables", "signs"),
    [
        ("s3", {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}, True),
        ("s3", {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, False),
        ("s3", {"AWS_ROLE_ARN": "dummy"}, False),
        ("s3", {"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI": "/dummy"}, False),
        ("gs", {"GOOGLE_BEARER_TOKEN": "dummy"}, True),
        ("gs", {"GOOGLE_CLOUD_PROJECT": "dummy"}, False),
        ("az", {"AZURE_STORAGE_ACCESS_KEY": "ZHVtbXk="}, True),
        ("az", {"AZURE_STORAGE_SAS_TOKEN": "sig=dummy"}, True),
        ("az", {"AZURE_CLIENT_ID": "dummy", "AZURE_TENANT_ID": "dummy"}, False),
        ("az", {"AZURE_USE_AZURE_CLI": "false"}, False),
    ],
)
def test_only_a_full_set_of_variables_counts_as_credentials(monkeypatch, scheme, variables, signs):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert ("skip_signature" not in config_of(scheme)) == signs


def test_azures_own_switch_for_a_role_is_no_request_for_one(monkeypatch):
    monkeypatch.setenv("AZURE_CREDENTIAL_TYPE", "managed_identity")
    assert config_of("az")["skip_signature"] == "true"
    assert config_of("az", account_key="ZHVtbXk=")["credential_type"] == "auto"
    assert "credential_type" not in config_of("az", instance_role=True)


def test_options_beat_variables_that_obstore_would_prefer(server, monkeypatch):
    saved(server.folder / "a.npy", VALUES)
    server.set(private=f"Credential={KEY}/")
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    monkeypatch.setenv("AWS_PROFILE", "none")
    assert len(ff.open(server.s3("a.npy"), storage_options=server.options)) == 40
    assert subprocess.check_output(["printenv", "AWS_SKIP_SIGNATURE"]) == b"true\n"


def test_the_key_of_one_azure_account_is_not_used_for_another(monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", "AccountName=other;AccountKey=ZHVtbXk=")
    assert config_of("az")["skip_signature"] == "true"
    assert "skip_signature" not in config_of("az", account_name="other")


def test_keys_in_the_options_are_not_sent_with_the_environments_token(server, monkeypatch):
    saved(server.folder / "a.npy", VALUES)
    monkeypatch.setenv("AWS_SESSION_TOKEN", HUSH)
    server.set(private=f"Credential={KEY}/")
    dataset = ff.open(server.s3("a.npy"), storage_options=server.options)
    assert_same(load(dataset)["frames"], VALUES)
    server.set(private=HUSH)  # Only a request with the token is let in.
    with pytest.raises(PermissionError):
        load(dataset)
    ff.open(server.s3("a.npy"), storage_options=server.options | {"session_token": HUSH})


def test_keys_come_from_options_or_variables_or_a_provider(server, monkeypatch):
    saved(server.folder / "a.npy", VALUES)
    server.set(private=f"Credential={KEY}/")
    keys = {"access_key_id": KEY, "secret_access_key": SECRET}
    provided = {**keys, "token": None, "expires_at": None}
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", NOWHERE)  # An option wins over it.
    for options in (
        {f"AWS_{key}": value for key, value in server.options.items()},
        {"endpoint_url": server.endpoint, "credential_provider": lambda: provided},
    ):
        assert len(ff.open(server.s3("a.npy"), storage_options=options)) == 40
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", server.endpoint)
    for key, value in keys.items():
        monkeypatch.setenv(f"AWS_{key.upper()}", value)
    dataset = ff.open(server.s3("a.npy"))
    assert_same(load(dataset)["frames"], VALUES)
    assert SECRET.encode() not in pickle.dumps(dataset)


def test_an_anonymous_request_that_is_refused_says_how_to_sign(server):
    saved(server.folder / "a.npy", VALUES)
    options = {"endpoint": server.endpoint, "skip_signature": True}
    assert len(ff.open(server.s3("a.npy"), storage_options=options)) == 40
    assert not any(request.signed for request in server.requests())
    server.set(private="Credential=")
    with pytest.raises(
        PermissionError, match="access_key_id.*AWS_SECRET_ACCESS_KEY.*instance_role"
    ):
        ff.open(server.s3("a.npy"), storage_options=options)


def secret_addresses(server, name):
    keys = {"access_key_id": HUSH, "secret_access_key": HUSH, "session_token": HUSH}
    azure = {"endpoint": server.endpoint, "account_name": "dummy", "sas_key": f"sig={HUSH}"}
    return [
        (server.s3(name), server.options | keys | IMPATIENT),
        (f"az://bucket/{name}", azure | IMPATIENT),
        (f"{server.http(name)}?X-Amz-Signature={HUSH}", IMPATIENT),
        (server.http(name).replace("//", f"//user:{HUSH}@"), IMPATIENT),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("fault", [400, 403, 404, 503, "reset", "short", "stall", "ignore range"])
def test_no_secret_is_in_the_error_for_a_fault(server, fault):
    saved(server.folder / "a.npy", VALUES)
    for address, options in secret_addresses(server, "a.npy"):
        server.heal()
        dataset = ff.open(address, storage_options=options)
        server.fail(fault)
        for step in (partial(ff.open, address, storage_options=options), partial(load, dataset)):
            with pytest.raises((OSError, ff.DataError), match="bucket/a.npy") as caught:
                step()
            assert HUSH not in all_that_is_said(caught.value)


@pytest.mark.parametrize("name", ["text.txt", "none.npy"])
def test_no_secret_is_in_an_openers_error(server, name):
    (server.folder / "text.txt").write_text("some words")
    address, _ = secret_addresses(server, name)[2]
    for opener in (
        *(ff.open, ff.open_frames, ff.open_deepmd, ff.open_folder, ff.open_atoms),
        lambda address: ff.open(address, no_such_option=1),
        lambda address: ff.open_frames(ff.Raw(address, "u1", 7)),
        lambda address: ff.open_frames(ff.Ragged(address, address)),
    ):
        with pytest.raises((OSError, ValueError, TypeError), match=name) as caught:
            opener(address)
        assert HUSH not in all_that_is_said(caught.value)


@pytest.mark.parametrize(
    ("scheme", "options", "cause"),
    [
        ("s3", {"secret": HUSH}, "'secret' is not valid"),
        ("s3", {"secret_access_key": HUSH}, "AccessKeyId"),
        ("s3", {"timeout": HUSH}, "timeout must be"),
        ("gs", {"service_account_key": f'{{"private_key": ["{HUSH}"]}}'}, "service account"),
        ("az", {"account_key": HUSH + "!"}, "Access Key"),
    ],
)
def test_a_bad_option_is_named_without_its_value(scheme, options, cause):
    options = PLACES[scheme] | {"skip_signature": True} | options
    with pytest.raises(
        ValueError, match=f"storage_options for {scheme}://b/a.npy.*{cause}"
    ) as caught:
        ff.open(f"{scheme}://b/a.npy", storage_options=options)
    assert HUSH not in all_that_is_said(caught.value)


@pytest.mark.parametrize("bad", [{"endpoint": "127.0.0.1:1"}, {"session_token": f"{HUSH}\n"}])
def test_an_option_that_makes_no_valid_request_is_explained(server, bad):
    with pytest.raises(ValueError, match="s3://bucket/a.npy.*http://.*line break") as caught:
        ff.open(server.s3("a.npy"), storage_options=server.options | bad)
    assert HUSH not in all_that_is_said(caught.value)


def test_keys_in_a_buckets_address_are_refused_and_not_shown(server):
    address = f"s3://user:{HUSH}@bucket/a.npy"
    with pytest.raises(ValueError, match="s3://bucket has an @") as caught:
        ff.open(address, storage_options=server.options)
    assert HUSH not in all_that_is_said(caught.value)


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        (f"s3://bucket/a.npy?X-Amz-Signature={HUSH}", "a.npy has a signed query"),
        (f"s3://key:{HUSH}/{HUSH}@bucket/a.npy", "Give keys in storage_options"),
        (f"s3a://key:{HUSH}@bucket/a.npy", "must start with.*s3a://bucket/a.npy"),
        (f"HTTP://127.0.0.1/a.npy?sig={HUSH}", "must start with"),
        (f" http://127.0.0.1/a.npy?sig={HUSH}", "must start with"),
    ],
)
def test_a_misspelt_address_is_refused_without_its_secret(server, address, cause):
    for opener in (ff.open, ff.open_frames, ff.open_deepmd, ff.open_folder, ff.open_atoms):
        with pytest.raises((ValueError, FileNotFoundError), match=cause) as caught:
            opener(address, storage_options=server.options)
        assert HUSH not in all_that_is_said(caught.value)
    assert HUSH not in repr(ff.Ragged([address], Path(address)))
    assert server.requests() == []


def test_no_secret_is_in_a_repr_a_state_or_a_cache(server, tmp_path):
    saved(server.folder / "a.npy", VALUES)
    for address, options in secret_addresses(server, "a.npy"):
        dataset = ff.open(address, storage_options=options)
        with ff.Loader(dataset, 20, device="cpu", cache=tmp_path / "cache") as loader:
            list(loader)
            shown = [dataset, dataset.parts, dataset.fields, loader, loader.state_dict()]
        with paths.storage_session(options):
            shown += [File.stat(address), ff.Raw(address, "u1", 1)]
        assert HUSH not in repr([shown, ff.Ragged(address, address)])
    kept = [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert kept
    assert not any(HUSH in str(path) or HUSH.encode() in path.read_bytes() for path in kept)


def test_the_doctor_refuses_an_address_and_does_not_show_its_query(server):
    done = CliRunner().invoke(app, ["doctor", f"{server.http('a.npy')}?sig={HUSH}"])
    assert done.exit_code
    assert f"{server.http('a.npy')} is an address" in done.output
    assert HUSH not in done.output
    assert server.requests() == []


def test_a_version_outlasts_a_signature_but_not_another_query_or_server(server, tmp_path):
    """Caches are keyed by it."""
    saved(server.folder / "a.npy", VALUES)
    queries = ["?X-Amz-Date=1&X-Amz-Signature=a", "?X-Amz-Date=2&X-Amz-Signature=b", "?id=2"]
    first, signed_anew, other = (File.stat(server.http("a.npy") + q).version for q in queries)
    assert first == signed_anew != other
    versions = set()
    with Server(server.folder) as second:
        for host in (server, server, second):
            with paths.storage_session(host.options):
                versions.add(File.stat(host.s3("a.npy")).version)
    assert len(versions) == 2


@pytest.mark.extras
def test_minio_takes_a_presigned_address(minio, tmp_path):
    import obstore

    minio.upload(saved(tmp_path / "a b.npy", VALUES), "signed/a b.npy")
    dataset = ff.open(obstore.sign(minio.client, "GET", "signed/a b.npy", timedelta(minutes=9)))
    assert_same(load(dataset)["frames"], VALUES)
    assert dataset.parts[0].name == f"{minio.endpoint}/bucket/signed/a%20b.npy"
