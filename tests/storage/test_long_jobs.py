"""What a job of several days meets: throttling, tokens that expire, and redirects that lapse."""

import io
import os
import random
import signal
import threading
from collections import Counter
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import numpy as np
import pytest

import framefeed as ff
from framefeed.storage import retries
from support.servers import KEY, SECRET
from support.servers.scripted import refusal
from tests.storage.replies import BRISK, HUSH, all_that_is_said, assert_right, part, s3_options
from tests.support import assert_same, load, noise


@pytest.fixture
def clock(monkeypatch):
    """The time of the retries, which passes only while they wait."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(retries, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(retries, "pause", lambda wait: setattr(clock, "now", clock.now + wait))
    return clock


def addresses(server):
    options = {"endpoint": server.endpoint, "access_key_id": KEY, "secret_access_key": SECRET}
    return {"s3": ("s3://bucket/a.npy", options), "http": (f"{server.endpoint}/a.npy", {})}


def provider_of(token):
    """Like obstore's for boto3, it promises more time than the token has."""
    keys = {"access_key_id": KEY, "secret_access_key": SECRET}
    return lambda: keys | {"token": token(), "expires_at": datetime.now(UTC) + timedelta(hours=1)}


@pytest.mark.parametrize("kind", ["s3", "http"])
@pytest.mark.parametrize("status", [429, 503])
def test_throttling_is_waited_out_for_over_five_minutes_with_one_warning(
    scripted, clock, kind, status
):
    server = scripted(lambda request: refusal(status) if clock.now < 330 else part(request))
    address, options = addresses(server)[kind]
    with pytest.warns(UserWarning, match=f"a.npy.*{status}.*throttling.*600 seconds") as said:
        dataset = ff.open(address, storage_options=options)
        clock.now = 300
        assert_right(dataset)
    assert len(said) == 1


@pytest.mark.parametrize("limit", [20, "20s", "0min 20sec", timedelta(seconds=20)])
def test_throttling_that_lasts_ends_at_the_retry_timeout(scripted, clock, limit):
    address, _ = addresses(scripted(lambda _: refusal(429)))["http"]
    options = {"retry_timeout": limit, "timeout": limit, "max_backoff": "500ms"}
    with pytest.warns(UserWarning), pytest.raises(OSError, match="429.*ff.Blocks.*retry_timeout"):
        ff.open(address, storage_options=options)
    assert clock.now == pytest.approx(20)


def test_a_server_is_left_alone_for_as_long_as_it_asks(scripted, clock):
    busy = refusal(429, headers={"Retry-After": "90"})
    server = scripted(lambda request: busy if clock.now < 90 else part(request))
    with pytest.warns(UserWarning):
        ff.open(addresses(server)["http"][0])
    assert (len(server.requests), clock.now) == (2, 90)


@pytest.mark.filterwarnings("ignore:.*throttling")
def test_ctrl_c_and_close_end_the_wait(scripted):
    server = scripted(part)
    dataset = ff.open(address := addresses(server)["http"][0])
    is_waiting = threading.Event()

    def throttle(_):
        is_waiting.set()
        return refusal(429, headers={"Retry-After": "500"})

    def interrupt():
        is_waiting.wait()
        os.kill(os.getpid(), signal.SIGINT)

    others = set(threading.enumerate())
    with ff.Loader(dataset, 4, device="cpu") as loader:
        server.answer = throttle
        for waits in (lambda: ff.open(address), lambda: dataset[30], lambda: list(loader)):
            is_waiting.clear()
            with pytest.raises(KeyboardInterrupt):
                threading.Thread(target=interrupt).start()
                waits()
    for thread in set(threading.enumerate()) - others:
        if thread.name == "request":
            thread.join(60)
            assert not thread.is_alive()


@pytest.mark.parametrize("reply", [(400, "ExpiredToken"), (403, "InvalidAccessKeyId"), (401, "")])
@pytest.mark.parametrize("source", ["provider", "variable"])
def test_an_expired_token_is_renewed(scripted, monkeypatch, reply, source):
    def token():
        return os.environ["AWS_SESSION_TOKEN"]

    server = scripted(
        lambda r: part(r) if r.headers["x-amz-security-token"] == token() else refusal(*reply)
    )
    options = {"endpoint": server.endpoint, "max_retries": 0}
    if source == "provider":
        options["credential_provider"] = provider_of(token)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "first")
    dataset = ff.open("s3://bucket/a.npy", storage_options=options)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "second")
    assert_right(dataset)


def test_a_token_that_cannot_be_renewed_is_a_permission_error(scripted):
    class LoginLapsed(Exception):
        pass

    def lapsed():
        raise LoginLapsed(HUSH)

    options = s3_options(scripted(lambda _: refusal(400, "ExpiredToken")))
    for more, message in [
        ({"session_token": HUSH}, "token has expired.*profile"),
        ({"credential_provider": lapsed}, "credential_provider or profile raised LoginLapsed"),
    ]:
        with pytest.raises(PermissionError, match=message) as caught:
            ff.open("s3://bucket/a.npy", storage_options=options | more)
        assert HUSH not in all_that_is_said(caught.value)


class Weather:
    """A bucket, a hub and its store, to which things happen after random counts of requests."""

    def __init__(self, seed, content):
        self.random, self.content = random.Random(seed), content
        self.token = self.signature = self.throttled = self.calm = 0
        self.met = Counter()

    def _advance(self):
        self.calm -= 1
        if self.calm < 0:
            self.calm = self.random.randint(15, 40)
            self.token += self.random.random() < 0.6
            self.signature += self.random.random() < 0.6
            self.throttled = self.random.choice([0, 0, 5, 25])

    def _refuse(self, what, *reply):
        self.met[what] += 1
        return refusal(*reply)

    def __call__(self, request):
        if self.throttled:
            self.throttled -= 1
            return self._refuse("throttling", self.random.choice([429, 503]))
        if request.target.startswith("/hub/"):
            self.met["redirect"] += 1
            return 307, {"Location": f"/store/a?sig={self.signature}"}, b""
        if request.target.startswith("/bucket/"):
            if request.headers["x-amz-security-token"] != str(self.token):
                return self._refuse("expiry", 400, "ExpiredToken")
        elif request.target != f"/store/a?sig={self.signature}":
            return self._refuse("lapse", 403, "AccessDenied")
        if self.random.random() < 0.02:
            return self._refuse("fault", 500)
        self._advance()
        self.met["served"] += 1
        return request.part_of(self.content)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*throttling", "ignore:.*requests")
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_soak_every_batch_is_right_while_tokens_expire_and_redirects_lapse(scripted, seed):
    values = noise((48, 20_000))
    np.save(stream := io.BytesIO(), values)
    weather = Weather(seed, stream.getvalue())
    server = scripted(weather)
    provider = provider_of(lambda: str(weather.token))
    options = BRISK | {"endpoint": server.endpoint, "credential_provider": provider}
    sources = ["s3://bucket/a.npy", f"{server.endpoint}/hub/a.npy"]
    dataset = ff.open_frames(sources, storage_options=options)
    with ff.Loader(dataset, 4, shuffle=True, seed=seed, device="cpu") as loader:
        for _ in range(6):
            seen = []
            for batch in loader:
                assert_same(batch["frames"], values[batch["frame_index"].numpy() % 48])
                seen += batch["frame_index"].tolist()
            assert sorted(seen) == list(range(96))
    assert all(weather.met[what] for what in ("throttling", "expiry", "lapse", "fault"))
    assert weather.met["redirect"] <= 2 * (weather.signature + 1) + weather.met["fault"]


def test_requests_are_made_where_no_thread_can_start(scripted, monkeypatch):
    """As on Python 3.12 once the main thread has ended."""
    start = threading.Thread.start

    def start_unless_for_requests(thread):
        if thread.name == "request":
            raise RuntimeError("can't create new thread at interpreter shutdown")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_unless_for_requests)
    address, _ = addresses(scripted(part))["http"]
    assert len(load(ff.open_frames([address, address]))["frames"]) == 80
