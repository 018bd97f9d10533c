"""A bucket's faults end in the right frames, or in an error that names the address and cause."""

import os
import re
import signal
import subprocess
import sys
import threading
import time

import h5py
import numpy as np
import pytest

import framefeed as ff
from framefeed.storage import paths
from framefeed.storage.file import File
from support.servers.faulty import Server
from tests.formats.test_zarr import version_2
from tests.support import assert_same, load, noise, run_python, saved, write_system

VALUES = noise((40, 1000))
IMPATIENT = {"max_retries": 3, "init_backoff": 0.001, "max_backoff": 0.01, "read_timeout": "500ms"}
PASSING = [429, 500, 503, "reset", "short", "stall", "stall in body"]


@pytest.fixture
def bucket(server):
    saved(server.folder / "a.npy", VALUES)
    server.options |= IMPATIENT
    return server


def opened(server, name="a.npy", **options):
    return ff.open_frames(server.s3(name), storage_options=server.options | options)


@pytest.mark.parametrize("etag", ["strong", "weak", "none"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: saved(path, VALUES + 1), "was replaced"),
        (lambda path: saved(path, VALUES[:2]), "went from 160,128 to 8,128 bytes"),
        (lambda path: saved(path, np.tile(VALUES, (2, 1))), "went from 160,128 to 320,128 bytes"),
        (lambda path: path.unlink(), "was deleted or moved"),
    ],
)
def test_an_object_that_changes_is_refused(bucket, etag, change, message):
    os.utime(bucket.folder / "a.npy", (1e9, 1e9))  # With no ETag, only its time tells.
    bucket.set(etag=etag)
    dataset = opened(bucket)
    assert_same(load(dataset, [30])["frames"], VALUES[[30]])
    change(bucket.folder / "a.npy")
    with pytest.raises(ff.DataError, match=f"s3://bucket/a.npy {message} after the dataset was"):
        load(dataset, [30])


def test_an_object_that_is_replaced_within_a_reply_is_not_mixed(bucket):
    with paths.storage_session(bucket.options | {"read_timeout": "2s"}):
        file = File.stat(bucket.s3("a.npy"))
    bucket.requests()
    bucket.fail("stall in body", times=1)

    def replace_once_asked():
        while not bucket.requests():
            time.sleep(0.01)
        saved(bucket.folder / "b.npy", VALUES + 1).replace(bucket.folder / "a.npy")

    (writer := threading.Thread(target=replace_once_asked)).start()
    with pytest.raises(ff.DataError, match="a.npy was replaced"):
        file.read(0, file.size)
    writer.join()


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["s3", "http"])
@pytest.mark.parametrize("fault", PASSING)
def test_a_passing_fault_is_retried(bucket, fault, scheme):
    bucket.set(etag="none")
    bucket.fail(fault, times=1)
    options = bucket.options | {"read_timeout": 0.3}
    dataset = ff.open_frames(getattr(bucket, scheme)("a.npy"), storage_options=options)
    bucket.fail(fault, times=2)
    assert_same(load(dataset)["frames"], VALUES)


@pytest.mark.slow
@pytest.mark.parametrize("fault", PASSING)
def test_a_passing_fault_in_a_listing_is_retried(bucket, fault):
    saved(bucket.folder / "d/e/a.npy", VALUES)
    for pattern in ("d/e/*.npy", "d/*/a.npy"):
        bucket.fail(fault, times=1, key="list-type")
        with paths.storage_session(bucket.options):
            assert paths.glob_matches(bucket.s3(pattern)) == [bucket.s3("d/e/a.npy")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (429, "answered HTTP 429.*also when asked again"),
        (503, "answered HTTP 503, SlowDown, also when asked again"),
        (400, "answered HTTP 400, InternalError. Check"),
        ("reset", "broke off"),
        ("short", "broke off"),
        ("stall", "stalled"),
        ("stall in body", "stalled"),
        ("ignore range", "ignores ranges"),
        (403, "Access was refused .HTTP 403.*credentials are current"),
        (401, "Access was refused .HTTP 401"),
    ],
)
def test_a_lasting_fault_names_the_address_and_the_cause(bucket, fault, cause):
    dataset = opened(bucket, max_retries=1, read_timeout="300ms")
    bucket.requests()
    bucket.fail(fault)
    with pytest.raises(OSError, match=f"{cause}.*s3://bucket/a.npy"):
        opened(bucket, max_retries=1, read_timeout="300ms")
    assert len(bucket.requests()) <= 12
    with pytest.raises(OSError, match=f"{cause}.*s3://bucket/a.npy"):
        load(dataset, [30])


def test_a_reply_with_less_than_its_range_is_refused(bucket):
    dataset = opened(bucket)
    bucket.fail("understated")
    for step in (lambda: opened(bucket), lambda: load(dataset)):
        with pytest.raises(ff.DataError, match="a.npy: a read of .* returned only"):
            step()


def test_a_server_that_is_gone_is_named(tmp_path):
    with Server(tmp_path) as server:
        pass
    with pytest.raises(ConnectionRefusedError, match="refused.*127.0.0.1.*a.npy"):
        ff.open(server.http("a.npy"), storage_options=IMPATIENT)


@pytest.mark.parametrize("opener", [ff.open, ff.open_frames, ff.open_deepmd, ff.open_folder])
def test_what_is_not_there_is_named(bucket, opener):
    for address, cause in [
        (bucket.s3("none"), "No such object, and the listing of it as a folder is empty"),
        ("s3://other/a.npy", "No such bucket"),
        (bucket.http("none"), "Plain HTTP has no listing"),
        (bucket.http("") + "*.npy", "Plain HTTP has no listing"),
    ]:
        with pytest.raises(OSError, match=f"{cause}.*{re.escape(address)}"):
            opener(address, storage_options=bucket.options)


def test_rights_to_one_folder_are_enough(bucket):
    version_2(bucket.folder / "mine/a.zarr", np.zeros((1100, 1, 1), "<u2"))
    write_system(bucket.folder / "mine/system", [0, 1])
    saved(bucket.folder / "mine/a.npy", VALUES)
    bucket.set(only="mine/")
    for name, frames in {"mine": 3, "mine/*.npy": 40, "mine/a.zarr": 1100}.items():
        opener = ff.open_deepmd if name == "mine" else ff.open
        assert len(opener(bucket.s3(name), storage_options=bucket.options)) == frames
    with pytest.raises(PermissionError, match="s3://bucket/a.npy"):
        opened(bucket)


def test_a_listing_goes_on_after_a_page_that_is_cut(bucket):
    (bucket.folder / "d").mkdir()
    for name in (names := [f"{number:04}" for number in range(1100)]):
        (bucket.folder / "d" / name).touch()
    bucket.fail("short", key="continuation-token")
    with paths.storage_session(bucket.options):
        assert paths.names_in(bucket.s3("d")) == names


@pytest.mark.parametrize("place", ["local", "bucket"])
def test_a_name_that_exists_is_taken_as_it_is_and_others_as_globs(bucket, place):
    names = ["s[1].npy", "s1.npy", "s2.npy", "Si[110]/a.npy", "Si1/a.npy", "t*.npy", "t1.npy"]
    for number, name in enumerate(names):
        saved(bucket.folder / name, np.full((1, 1), number))
    root = bucket.s3() if place == "bucket" else f"{bucket.folder}/"
    for location, expected in {
        "s[1].npy": [0],
        "s[12].npy": [1, 2],
        "Si[110]/a.npy": [3],
        "Si[110]/*.npy": [3],
        "Si[110]/[a].npy": [3],
        "Si[12]/*.npy": [4],
        "t*.npy": [5],
    }.items():
        dataset = ff.open_frames(root + location, storage_options=bucket.options)
        assert load(dataset)["frames"].flatten().tolist() == expected, location


def test_a_name_with_brackets_needs_no_right_to_list(bucket):
    saved(bucket.folder / "Si[110]/s[1].npy", VALUES)
    bucket.fail(403, key="list-type")
    assert_same(load(opened(bucket, "Si[110]/s[1].npy"))["frames"], VALUES)


def test_a_glob_without_matches_is_named(bucket):
    with pytest.raises(FileNotFoundError, match=r"No file matches: 's3://bucket/\*.h5'"):
        opened(bucket, "*.h5")


def test_an_empty_object_is_called_empty(bucket):
    (bucket.folder / "empty.npy").touch()
    with pytest.raises(ff.DataError, match="s3://bucket/empty.npy is empty"):
        opened(bucket, "empty.npy")


def test_names_that_lead_upwards_are_refused(bucket):
    saved(bucket.folder.parent / "outside.npy", VALUES)
    for address in (bucket.s3("../outside.npy"), bucket.http("") + "%2e%2e/outside.npy"):
        with pytest.raises(ff.DataError, match='cannot be read.*"\\.\\."'):
            ff.open(address, storage_options=bucket.options)
    assert bucket.requests() == []
    bucket.set(extra_keys=["../outside.npy"])
    with pytest.raises(ff.DataError, match='s3://bucket cannot be listed.*"\\.\\."'):
        opened(bucket, "**/*.npy")


@pytest.mark.slow
def test_a_forked_child_is_refused_before_any_request(bucket):
    code = """
        import os, sys
        from framefeed.storage.file import File
        keys = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
        os.environ.update(keys, AWS_ENDPOINT_URL=sys.argv[2])
        file = File.stat(sys.argv[1])
        if os.fork() == 0:
            for request in (lambda: file.read(50_000, 9), lambda: File.stat(sys.argv[1])):
                try:
                    request()
                except OSError as error:
                    print(error, flush=True)
            os._exit(0)
        os.wait()
        print(len(file.read(50_000, 5)))
    """
    arguments = bucket.s3("a.npy"), bucket.endpoint
    *refusals, parents = run_python(code, *arguments, timeout=60).stdout.splitlines()
    assert [bool(re.search('was forked.*"spawn".*a.npy', line)) for line in refusals] == [True] * 2
    assert parents == "5"
    assert len(bucket.requests()) == 2


@pytest.mark.slow
def test_a_forked_child_may_read_before_any_request_and_over_http_always(bucket):
    code = """
        import os, sys
        from framefeed.storage.file import File

        def in_a_child(read):
            if os.fork() == 0:
                print(read(), flush=True)
                os._exit(0)
            os.wait()

        options = {"endpoint": sys.argv[2], "access_key_id": "dummy", "secret_access_key": "dummy"}
        from framefeed.storage.paths import storage_session
        with storage_session(options):
            in_a_child(lambda: File.stat("s3://bucket/a.npy").size)
        file = File.stat(sys.argv[1])
        expected = file.read(50_000, 9)
        in_a_child(lambda: file.read(50_000, 9) == expected)
    """
    done = run_python(code, bucket.http("a.npy"), bucket.endpoint, timeout=60)
    assert done.stdout.split() == ["160128", "True"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.npy", "many/*.npy", "one.h5", "many/*.h5"])
def test_ctrl_c_ends_an_opener_that_waits(bucket, name):
    """The replies never come, and the client would wait for an hour."""
    (bucket.folder / "many").mkdir()
    for stem in ("one", "many/a", "many/b"):
        saved(bucket.folder / f"{stem}.npy", VALUES)
        with h5py.File(bucket.folder / f"{stem}.h5", "w") as file:
            file["x"] = h5py.ExternalLink("a.npy", "x")
    bucket.fail("stall", key="a.npy")
    options = bucket.options | {"read_timeout": "1h", "timeout": "1h"}
    code = f"import framefeed as ff; ff.open_frames({bucket.s3(name)!r}, storage_options={options})"
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE, text=True) as child:
        try:
            while not any("a.npy" in request.key for request in bucket.requests()):
                assert child.poll() is None
                time.sleep(0.05)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=30)[1].endswith("KeyboardInterrupt\n")
            assert child.returncode == -signal.SIGINT
        finally:
            child.kill()


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["interrupt", "exit"])
def test_a_stall_under_h5pys_lock_does_not_keep_a_process_from_ending(bucket, ending):
    for stem in "ab":
        with h5py.File(bucket.folder / f"{stem}.h5", "w") as file:
            for number in range(8):
                file[f"{number}/x"] = np.zeros((400, 200))
    code = """
        import os, signal, sys, threading, time, h5py, framefeed as ff
        from support.servers.faulty import Server

        server = Server(sys.argv[1], delay=0.2)
        options = server.options | {"read_timeout": "1h", "timeout": "1h"}

        def stall():
            while not any(request.start for request in server.requests()):
                time.sleep(0.01)
            server.fail("stall")
            server.requests()
            while not server.requests():
                time.sleep(0.01)

        def opened():
            try:
                ff.open_frames(server.s3("*.h5"), storage_options=options)
            except BaseException:
                h5py.File(f"{sys.argv[1]}/a.h5").close()

        if sys.argv[2] == "exit":
            threading.Thread(target=opened, daemon=True).start()
            stall()
        else:
            threading.Thread(target=lambda: (stall(), os.kill(os.getpid(), signal.SIGINT))).start()
            opened()
        print("ended")
        """
    assert run_python(code, bucket.folder, ending, timeout=60).stdout.split() == ["ended"]


@pytest.mark.slow
@pytest.mark.parametrize("stalled", ["a.h5", "b.h5"], ids=["in h5py", "between its calls"])
def test_a_process_ends_cleanly_while_another_thread_has_an_hdf5_file_open(bucket, stalled):
    with h5py.File(bucket.folder / "a.h5", "w") as file:
        file["first"] = VALUES
        file["later/x"] = h5py.ExternalLink("b.h5", "x")
    code = """
        import sys, threading, time, framefeed as ff
        from support.servers.faulty import Server

        server = Server(sys.argv[1], delay=0.5)
        address = server.http("a.h5#later/x")
        threading.Thread(target=ff.open_frames, args=[address], daemon=True).start()
        while not server.requests():
            time.sleep(0.01)
        server.fail("stall", key=sys.argv[2])
        while not any(request.key == sys.argv[2] for request in server.requests()):
            time.sleep(0.01)
        print("ended")
        """
    assert run_python(code, bucket.folder, stalled, timeout=60).stdout.split() == ["ended"]


@pytest.mark.extras
def test_minio_reports_a_replaced_object_wrong_keys_and_a_missing_bucket(minio, tmp_path):
    address = minio.upload(saved(tmp_path / "a.npy", VALUES), "faults/a.npy")
    dataset = ff.open(minio.s3("faults/*.npy"), storage_options=minio.options)
    assert_same(load(dataset)["frames"], VALUES)
    minio.upload(saved(tmp_path / "a.npy", VALUES + 1), "faults/a.npy")
    with pytest.raises(ff.DataError, match="faults/a.npy was replaced"):
        load(dataset)
    with pytest.raises(PermissionError, match="SignatureDoesNotMatch.*faults/a.npy"):
        ff.open(address, storage_options=minio.options | {"secret_access_key": "wrong"})
    with pytest.raises(PermissionError, match="anonymous.*AWS_ACCESS_KEY_ID"):
        ff.open(address, storage_options={"endpoint": minio.endpoint, "skip_signature": True})
    with pytest.raises(FileNotFoundError, match="No such bucket"):
        ff.open("s3://other/a.npy", storage_options=minio.options)
