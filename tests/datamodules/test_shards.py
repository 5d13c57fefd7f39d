import bz2
import gzip
import io
import json
import lzma
import pickle
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from k3lab.datamodules import DataError, shards
from k3lab.datamodules.locations import find_shards
from k3lab.datamodules.samples import Sample
from k3lab.datamodules.shards import ShardWriter, read_shard
from tests.datamodules.streams import assert_same_batches, datamodule, numbers, take, text, write


def tar_of(path, members, form=tarfile.PAX_FORMAT):
    with tarfile.open(path, "w", format=form) as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(data), 1.5 if form == tarfile.PAX_FORMAT else 1
            tar.addfile(info, io.BytesIO(data))
    return str(path)


def contents(shard, *args):
    return [(record.key, record.files, record.problem) for record in read_shard(str(shard), *args)]


@pytest.fixture
def shard(tmp_path):
    return Path(write(tmp_path / "data", [12]), "part-000000.tar")


@pytest.fixture
def server(tmp_path):
    """Serves tmp_path. The next `breaks` replies stop half way."""

    class Handler(SimpleHTTPRequestHandler):
        def copyfile(self, source, output):
            data = source.read()
            if httpd.breaks:
                httpd.breaks -= 1
                data = data[: len(data) // 2]
            output.write(data)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as httpd:
        httpd.breaks, httpd.url = 0, f"http://127.0.0.1:{httpd.server_port}"
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        yield httpd
        httpd.shutdown()


@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_every_tar_dialect_gives_the_same_samples(tmp_path, form):
    key = "v1.0/" + "d" * 90 + "/" + "é" * 20
    members = [(f"{key}.TXT", b"a"), (f"v1.0/._{'é' * 20}.txt", b"mac"), (f"{key}.seg.png", bytes(512)), ("b.txt", b"")]
    assert contents(tar_of(tmp_path / "a.tar", members, form)) == [
        (key, {"txt": b"a", "seg.png": bytes(512)}, None),
        ("b", {"txt": b""}, None),
    ]


@pytest.mark.parametrize("compress", [bytes, gzip.compress, partial(bz2.compress, compresslevel=1), lzma.compress])
@pytest.mark.parametrize("prefix", ["", "pipe:cat "])
def test_reading_continues_from_any_sample(shard, compress, prefix):
    expected = contents(shard)
    shard.write_bytes(compress(shard.read_bytes()))
    name = f"{prefix}{shard}"
    records = list(read_shard(name))
    assert contents(name) == expected
    for index in (0, 5, 10):
        assert contents(name, records[index].following) == expected[index + 1 :]
    assert contents(name, records[2].following, 3, 1) == expected[4::3]


def test_a_cut_anywhere_is_reported_and_no_partial_sample_passes(tmp_path):
    shard = Path(write(tmp_path, [3]), "part-000000.tar")
    whole, data = contents(shard), shard.read_bytes()
    for size in range(512, len(data.rstrip(b"\0")), 128):
        shard.write_bytes(data[:size])
        *good, (_, _, problem) = contents(shard)
        assert good == whole[: len(good)]
        assert "cut off" in problem
        reports = [found for phase in range(2) for _, _, found in contents(shard, None, 2, phase) if found]
        assert len(reports) == 1


def test_damage_inside_a_shard_is_reported(shard):
    data = shard.read_bytes()
    packed = gzip.compress(data)
    middle = list(read_shard(str(shard)))[5].following.offset
    hole = data[:middle] + bytes(512) + data[middle + 512 :]
    for damaged in (packed[: len(packed) // 2], packed[:-8] + bytes(8), hole):
        shard.write_bytes(damaged)
        assert "rest of the shard" in contents(shard)[-1][2]


def test_joined_tars_are_read_to_the_end(shard):
    expected = contents(shard)
    shard.write_bytes(shard.read_bytes() * 2)
    assert contents(shard) == expected * 2


@pytest.mark.parametrize("data", [b"", b"caption,image\n" * 100, gzip.compress(b'{"text": "a"}\n' * 100, mtime=0)])
def test_a_file_that_is_no_tar_is_refused(tmp_path, data):
    (tmp_path / "a.tar").write_bytes(data)
    with pytest.raises(DataError, match=r"data.train: .*a.tar is not a tar shard"):
        datamodule(str(tmp_path / "a.tar")).check()


def test_oversized_and_ambiguous_samples_are_bad_and_the_next_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "MAX_SAMPLE_BYTES", 100)
    members = [("a.txt", bytes(101)), ("b.txt", b"1"), ("b.txt", b"2"), ("c.txt", b"ok")]
    large, twice, good = contents(tar_of(tmp_path / "a.tar", members))
    assert "over the limit" in large[2] and not large[1]
    assert "two .txt" in twice[2]
    assert good == ("c", {"txt": b"ok"}, None)


def test_pickles_in_a_shard_stay_bytes(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    members = [("a.txt", b"<1>"), *((f"a.{kind}", pickle.dumps(Touch())) for kind in ("pkl", "pyd", "pth", "npy"))]
    assert set(numbers(take(datamodule(tar_of(tmp_path / "a.tar", members)), 1))) == {1}
    assert not (tmp_path / "unpickled").exists()


def test_an_interrupted_writer_leaves_only_complete_shards(tmp_path):
    with pytest.raises(KeyboardInterrupt), ShardWriter(tmp_path, "a", max_samples=2) as writer:
        for number in range(3):
            writer.write(str(number), text(number).to_files())
        raise KeyboardInterrupt
    assert [path.name for path in tmp_path.iterdir()] == ["a-000000.tar"]
    with tarfile.open(writer.paths[0]) as tar:
        assert tar.getnames() == ["0.txt", "1.txt"]


def test_every_spelling_finds_the_same_shards(tmp_path):
    folder = write(tmp_path / "my data", [1, 1, 1])
    Path(folder, "stats.json").write_text("{}")
    expected = [f"{folder}/part-00000{index}.tar" for index in range(3)]
    spellings = [folder, f"{folder}/*", f"{folder}/part-{{000000..000002}}.tar", f"{tmp_path}/**/*.tar"]
    spellings += [f"file:{folder}", "::".join(expected)]
    for spelling in [*spellings, Path(folder).as_uri(), str(tmp_path), [folder, expected[1]]]:
        assert find_shards(spelling) == expected


@pytest.mark.parametrize("layout", ["{}-000.tar", "{}/000.tar", "coco_{}2017.tar"])
def test_a_folder_of_several_splits_gives_only_the_one_asked_for(tmp_path, layout):
    paths = {split: tmp_path / layout.format(split) for split in ("train", "val", "test")}
    for path in paths.values():
        path.parent.mkdir(exist_ok=True)
        path.touch()
    assert find_shards(str(tmp_path), "train") == [str(paths["train"])]
    assert find_shards(str(tmp_path), "val") == [str(paths["val"])]


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("{}/data/part-{{000000..000001}}.tar", "part-000001.tar does not exist"),
        ("{}/data/*.tgz", "no shard"),
        ("{}/empty", "holds no shards"),
        ("{}/{{0..3.tar", "braces"),
        ("{}/" + "x" * 300, "does not exist"),
        ("nothing://{}", "pipe:"),
        ("pipe:exit 3", "status 3"),
        ("builtin:icon", "builtin:icons/train"),
    ],
)
def test_missing_shards_are_refused_before_any_work(tmp_path, shard, pattern, cause):
    (tmp_path / "empty").mkdir()
    with pytest.raises(DataError, match=f"data.val: .*{cause}"):
        datamodule(str(shard), pattern.format(tmp_path)).check()


def test_http_gives_the_same_batches_and_survives_a_broken_download(tmp_path, server):
    local = take(datamodule(write(tmp_path, [40, 30])), 20)
    server.breaks = 1
    data = datamodule(server.url + "/part-{000000..000001}.tar")
    remote = take(data, 20)
    assert numbers(remote) == numbers(local)
    assert data.counters()["train/skipped"] == server.breaks == 0
    data.load_state_dict({"format": 1, "positions": [remote[11].position]})
    assert_same_batches(take(data, 8), remote[12:])


def test_a_download_that_keeps_failing_stops_the_run(tmp_path, server):
    write(tmp_path, [40])
    with pytest.raises(DataError, match=r"absent.tar: curl exited with status 22"):
        datamodule(server.url + "/absent.tar").check()
    server.breaks = 100
    with pytest.raises(DataError, match=r"cannot read the shard .*part-000000.tar"):
        take(datamodule(server.url + "/part-000000.tar"), 20)


def test_names_and_urls_never_reach_a_shell(tmp_path, server, monkeypatch):
    monkeypatch.chdir(tmp_path)
    odd = tar_of(tmp_path / "a;touch ran;$(touch ran)[1].tar", [("$(touch ran).txt", b"<1>")])
    assert set(numbers(take(datamodule(odd), 1))) == {1}
    with pytest.raises(DataError):
        datamodule(server.url + "/a';touch ran;'$(touch ran).tar").check()
    assert not (tmp_path / "ran").exists()


def test_other_tools_shards_have_their_known_sample_counts(real_data):
    answers = json.loads((real_data / "foreign" / "answers.json").read_text())
    tars = {name: answer for name, answer in answers.items() if name.endswith((".tar", ".tgz"))}
    assert len(tars) == 6
    for name, answer in tars.items():
        records = list(read_shard(str(real_data / "foreign" / name)))
        assert [record.problem for record in records] == [None] * answer["samples"]
    labelled = next(read_shard(str(real_data / "foreign" / "webdataset" / "sample.tgz")))
    assert Sample.from_record(labelled, "cls").caption.isdigit()
