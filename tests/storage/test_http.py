"""Plain HTTP: what is sent and to whom, redirects, and servers that give less than a bucket."""

import base64
import io

import pytest

import framefeed as ff
from framefeed.storage import paths
from framefeed.storage.file import File
from support.servers.scripted import refusal
from tests.storage.replies import BRISK, CONTENT, HUSH, VALUES, all_that_is_said, assert_right, part
from tests.support import assert_same, load, run_python


def redirect(location):
    return 302, {"Location": location}, b""


@pytest.mark.parametrize(
    "target",
    [
        "/Na%2b/refs%2Fpr%2F3/a.npy",
        "/Na+/a%20b.npy",
        "/Si[110]/%5B%7E.npy?x=[%2f]",
        "/a//b@2x.npy",
        "/records/5/",
        "/get/?name='a'",
        "/?file=a.npy",
        "/?sig=a",
        "/a.npy?",
    ],
)
def test_an_address_is_asked_for_as_it_was_given(scripted, target):
    server = scripted(part)
    assert_right(ff.open(server.endpoint + target))
    assert {request.target for request in server.requests} == {target}


def test_only_what_cannot_be_sent_is_escaped(scripted):
    server = scripted(part)
    assert_right(ff.open(f"{server.endpoint}/5 Å 100%.npy?sig=a b\n"))
    assert {r.target for r in server.requests} == {"/5%20%C3%85%20100%25.npy?sig=a%20b"}


def test_an_address_does_not_get_the_signature_of_its_neighbour(scripted):
    server = scripted(part)
    targets = ["/d/a.npy?sig=a", "/d/b.npy", "/d/e/c.npy"]
    load(ff.open_frames([server.endpoint + target for target in targets]))
    assert {request.target for request in server.requests} == set(targets)


@pytest.mark.parametrize("query", ["sig=a", "id=7"])
def test_a_file_inside_a_folder_gets_its_query(scripted, query):
    server = scripted(lambda request: request.part_of(b"{}"))
    with paths.storage_session():
        folder = paths.normalize(f"{server.endpoint}/a.zarr/?{query}")
        assert paths.is_folder(folder)
        file = File.stat(paths.inside(folder, "b c/0"))
    file.store.file(paths.inside(folder, "1/1"))
    keys = "zarr.json", "b%20c/0", "1/1"
    assert [r.target for r in server.requests] == [f"/a.zarr/{key}?{query}" for key in keys]


def test_a_password_and_headers_go_only_to_the_host_that_was_given(scripted):
    other = scripted(part)
    hub = scripted(lambda r: part(r) if r.target == "/own" else redirect(f"{other.endpoint}/a"))
    address = hub.endpoint.replace("//", "//me:p%40ss%2F@")
    for name in ("own", "moved"):
        assert_right(ff.open(f"{address}/{name}", storage_options={"headers": {"X-Key": HUSH}}))
    basic = f"Basic {base64.b64encode(b'me:p@ss/').decode()}"
    for server, expected in ((hub, (basic, HUSH)), (other, (None, None))):
        sent = {(r.headers["Authorization"], r.headers["X-Key"]) for r in server.requests}
        assert sent == {expected}


@pytest.mark.slow
def test_no_connection_is_left_open_at_exit(scripted):
    script = """
        import atexit, gc, socket, sys
        def count():
            print(sum(type(x) is socket.socket and x.fileno() >= 0 for x in gc.get_objects()))
        atexit.register(count)  # It runs after those that are registered later.
        import framefeed as ff
        ff.open(sys.argv[1])
        count()
    """
    assert run_python(script, f"{scripted(part).endpoint}/a.npy").stdout.split() == ["1", "0"]


@pytest.mark.parametrize("header", ["Authorization", "Cookie", "X-Key"])
def test_headers_do_not_follow_a_redirect_that_begins_after_opening(scripted, header):
    other, hub = scripted(part), scripted(part)
    dataset = ff.open(f"{hub.endpoint}/a.npy", storage_options={"headers": {header: HUSH}})
    hub.answer = lambda _: redirect(f"{other.endpoint}/a")
    assert_right(dataset)
    assert {request.headers[header] for request in hub.requests} == {HUSH}
    assert {request.headers[header] for request in other.requests} == {None}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_retry": 1}, "no option 'max_retry'. Did you mean 'max_retries'"),
        ({"token": HUSH}, "no option 'token'.*Authorization"),
        ({"headers": {"Authorization": f"{HUSH}\n"}}, "headers.*line break"),
        ({"headers": {"X-Version": 2}}, "headers must be .* text"),
        ({"read_timeout": "soon"}, "read_timeout must be a number of seconds"),
        ({"retry_timeout": -1}, "retry_timeout must be a number of seconds"),
        ({"root_certificate": "/none.pem"}, "root_certificate.*/none.pem: No such file"),
    ],
)
def test_a_bad_option_is_refused_by_name(scripted, options, message):
    server = scripted(part)
    with pytest.raises(ValueError, match=f"storage_options for .*/a.npy.*{message}") as caught:
        ff.open(f"{server.endpoint}/a.npy", storage_options=options)
    assert HUSH not in all_that_is_said(caught.value)
    assert server.requests == []


@pytest.mark.parametrize("lapse", [400, 403, 404, 410])
def test_a_redirect_is_followed_once_and_again_when_its_target_lapses(scripted, lapse):
    valid = ["/blob?sig=1"]
    store = scripted(lambda r: part(r) if r.target in valid else refusal(lapse))
    hub = scripted(lambda _: redirect(store.endpoint + valid[0]))
    dataset = ff.open(f"{hub.endpoint}/a.npy")
    for number in range(len(dataset)):
        assert_same(dataset[number]["frames"], VALUES[number])
    assert len(hub.requests) == 1
    valid[0] = "/blob?sig=2"
    scattered = list(range(0, 40, 19))
    assert_same(load(dataset, scattered)["frames"], VALUES[scattered])
    assert len(hub.requests) == 2


def test_a_target_that_has_lapsed_by_the_time_it_is_asked_is_looked_up_again(scripted):
    lapses = []
    store = scripted(lambda request: refusal(*lapses.pop()) if lapses else part(request))
    hub = scripted(lambda _: redirect(f"{store.endpoint}/blob"))
    dataset = ff.open(f"{hub.endpoint}/a.npy")
    lapses += [(403, "AccessDenied")] * 9
    assert_same(dataset[30]["frames"], VALUES[30])
    lapses += [(403, "AccessDenied")] * 99
    with pytest.raises(PermissionError, match="where the address redirects to"):
        dataset[30]


def test_a_redirect_that_comes_to_lead_to_another_file_is_a_change(scripted):
    tags = ["one"]
    server = scripted(
        lambda r: r.part_of(CONTENT, {"ETag": tags[0]}) if tags[0] in r.target else refusal(403)
    )
    dataset = ff.open(scripted(lambda _: redirect(f"{server.endpoint}/{tags[0]}")).endpoint + "/a")
    tags[0] = "two"
    with pytest.raises(ff.DataError, match="was replaced"):
        load(dataset)


def test_many_redirected_files_are_read_with_one_redirect_each(scripted):
    server = scripted(lambda r: part(r) if "sig=" in r.target else redirect(f"?sig={r.target}"))
    dataset = ff.open_frames([f"{server.endpoint}/{number}.npy" for number in range(50)])
    assert_same(load(dataset, range(39, 2000, 40))["frames"], VALUES[[39] * 50])
    assert sum("sig=" not in request.target for request in server.requests) == 50


@pytest.mark.parametrize(
    ("location", "message"),
    [(f"/a?sig={HUSH}", "redirects in a circle"), ("file:///a.npy", "no HTTP address")],
)
def test_a_redirect_that_leads_nowhere_is_named(scripted, location, message):
    with pytest.raises(OSError, match=f"{message}.*/a.npy") as caught:
        ff.open(f"{scripted(lambda _: redirect(location)).endpoint}/a.npy")
    assert HUSH not in all_that_is_said(caught.value)


@pytest.mark.parametrize(
    "header", [{"Content-Disposition": "inline; filename=Å"}, {"Transfer-Encoding": "chunked"}]
)
def test_a_valid_reply_that_obstore_refuses_is_read(scripted, header):
    server = scripted(lambda request: request.part_of(CONTENT, header))
    assert_right(ff.open(f"{server.endpoint}/a.npy", storage_options={"max_retries": 0}))


def test_a_reply_with_another_range_is_refused(scripted):
    server = scripted(part)
    dataset = ff.open(f"{server.endpoint}/a.npy")
    server.answer = lambda r: r.part_of(CONTENT, {"Content-Range": f"bytes 0-3999/{len(CONTENT)}"})
    with pytest.raises(OSError, match="ignores ranges"):
        dataset[20]


@pytest.mark.parametrize("header", [{}, {"Transfer-Encoding": "chunked"}])
def test_a_server_without_ranges_gives_atoms_and_whole_files_but_no_arrays(scripted, header):
    text = "".join(f"1\nenergy={number}\nH 0 0 0\n" for number in range(2000)).encode()
    server = scripted(lambda r: (200, header, CONTENT if "npy" in r.target else text))
    for opener in (ff.open, ff.open_atoms):
        energies = load(opener(f"{server.endpoint}/a.xyz"))["energy"]
        assert energies.tolist() == list(range(2000))
    file = File.stat(address := f"{server.endpoint}/a.npy")
    file.download(out := io.BytesIO())
    assert out.getvalue() == CONTENT
    assert file.read(100_000, 9) == CONTENT[100_000:100_009]
    for source in (address, ff.Raw(address, "u1", 1)):
        with pytest.raises(OSError, match="ignores ranges.*Download the file.*a.npy"):
            ff.open_frames(source)


def test_files_that_are_fetched_whole_again_and_again_get_one_warning(scripted):
    server = scripted(lambda _: (200, {"ETag": "one"}, CONTENT))
    with paths.storage_session():
        files = [File.stat(f"{server.endpoint}/{number}") for number in range(6)]
    with pytest.warns(UserWarning, match="/0 is fetched again.*ignores ranges") as said:
        assert {file.read(99_000, 9) for file in files * 2} == {CONTENT[99_000:99_009]}
    assert len(said) == 1


def test_requests_go_through_a_proxy_unless_it_excludes_the_host(scripted):
    server, proxy = scripted(part), scripted(part)
    options = BRISK | {"proxy_url": proxy.endpoint.replace("//", "//me:pass@")}
    assert_right(ff.open(address := f"{server.endpoint}/a.npy", storage_options=options))
    sent = {(r.target, r.headers["Proxy-Authorization"]) for r in proxy.requests}
    assert (sent, server.requests) == ({(address, "Basic bWU6cGFzcw==")}, [])
    proxy.requests.clear()
    assert_right(ff.open(address, storage_options=options | {"proxy_excludes": "127.0.0.0/8"}))
    assert proxy.requests == []
