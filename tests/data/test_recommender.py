import re
from datetime import datetime, timezone

import pytest
import torch

from examples.recommender import Options, hit_rate, hold_out, main, read_csv
from pipeline.data import InteractionWindows

PLAIN = "user,item,reward,time\n12,café,4.5,30\n12,007,3,20\n"
EXPECTED = {"user": ["12", "12"], "item": ["café", "007"], "reward": [4.5, 3], "time": [30, 20]}


@pytest.fixture
def read(tmp_path):
    def read(text, saved_as="utf-8", **options):
        (tmp_path / "log.csv").write_bytes(text.encode(saved_as))
        return read_csv(tmp_path / "log.csv", Options(time="time", **options)).to_dict("list")

    return read


def rates(capsys):
    return [float(rate) for rate in re.findall(r"([\d.]+)%", capsys.readouterr().out)]


def test_the_policy_beats_the_most_popular_items_on_movielens(capsys):
    main(Options(steps=300))
    policy, popular = rates(capsys)
    assert policy > 1.5 * popular > 0


def test_the_policy_learns_a_cycle_from_a_csv_file(tmp_path, capsys):
    rows = [f"u{user},i{(user + t) % 12},{t}" for t in range(9, 0, -1) for user in range(24)]
    (tmp_path / "log.csv").write_text("\n".join(["who,what,when", *rows]))
    main(Options(tmp_path / "log.csv", "who", "what", None, "when", frame_size=2, top=1, steps=60))
    policy, popular = rates(capsys)
    assert policy == 100 and popular < 20


def test_the_last_events_of_each_user_are_held_out_and_scored():
    log = {"user": [0] * 5 + [1] * 2, "item": range(7)}
    windows = InteractionWindows(log, 1, reward=None)
    train, test = hold_out(windows, 2)
    assert windows[train.indices]["action"].tolist() == [1, 2]
    assert windows[test.indices]["action"].tolist() == [3, 4, 6]
    # Item 3 comes first, except after item 3 itself, where item 4 does.
    scores = torch.tensor([0.0, 0, 0, 2, 1, 0, 0])
    assert hit_rate(test, lambda batch: scores.repeat(len(batch), 1), 1) == 2 / 3
    with pytest.raises(ValueError, match="more than 5 events"):
        hold_out(windows, 4)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (PLAIN, "utf-8-sig"),
        (PLAIN.replace("\n", "\r\n"), "utf-8"),
        (PLAIN.replace(",", "\t"), "utf-8"),
        (PLAIN.replace(",", ";").replace(".", ","), "utf-8"),
        (PLAIN.replace("user,", " User , ") + "\n,,,\n", "utf-8"),
        (PLAIN.replace("12", "12.0", 1), "utf-8"),
        (PLAIN.replace("4.5", "4.5E+00"), "utf-8"),
    ],
)
def test_the_usual_ways_to_save_a_table_read_alike(read, text, encoding):
    assert read(text, encoding) == EXPECTED


def test_another_encoding_or_separator_is_read_or_named(read):
    assert read(PLAIN.replace(",", "|"), separator="|") == EXPECTED
    assert len(set(read(PLAIN + "12,cafè,1,1", "cp1252")["item"])) == 3
    assert read(PLAIN, "utf-16", encoding="utf-16") == EXPECTED
    with pytest.raises(ValueError, match="--encoding"):
        read(PLAIN, "utf-16")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,NA,1,1", "column 'item': nan is a missing value"),
        ("1,1.23E+15,1,1", "rounded by a spreadsheet"),
        ("1,a,1,1.26E+09", "rounded by a spreadsheet"),
        ('1,a,"1,234",1', "decimal comma or a thousands separator"),
        ("1,a,good,1", "column 'reward': 'good' is not a number"),
        ("1,a,1,02/03/2024", "--time-format"),
        ("1,a,1,02032024", "--time-format"),
        ("1,a,4", "column 'time': nan is a missing value"),
    ],
)
def test_a_doubtful_value_is_refused_with_its_row(read, row, message):
    with pytest.raises(ValueError, match=f"Row 4.*{message}"):
        read(PLAIN + row)


@pytest.mark.parametrize(
    ("row", "message"),
    [("1,a,4,5,1", "4 fields in line 4, saw 5"), ('1,"a,4,1\n1,b,4,2', "end of data")],
)
def test_a_broken_row_is_refused(read, row, message):
    with pytest.raises(ValueError, match=message):
        read(PLAIN + row)


def test_dates_are_read_in_the_given_format(read):
    text = "user,item,reward,time\n1,a,1,02/03/2024"
    assert read(text, time_format="%d/%m/%Y")["time"] == [datetime(2024, 3, 2, tzinfo=timezone.utc)]
    with pytest.raises(ValueError, match="Row 2.*does not match"):
        read(text, time_format="%Y/%m/%d")


def test_a_missing_or_repeated_column_is_refused(read):
    with pytest.raises(ValueError, match="0 columns named 'movie'"):
        read(PLAIN, item="movie")
    with pytest.raises(ValueError, match="2 columns named 'item'"):
        read(PLAIN.replace("time", "time,item"))
