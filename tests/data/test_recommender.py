import re
from datetime import datetime

import pytest
import torch

from examples.recommender import Options, hit_rate, hold_out, main, read_csv
from pipeline.data import InteractionWindows

PLAIN = "user,item,reward,time\n12,café,4.5,30\n12,007,3,20\n"
EXPECTED = {"user": ["12", "12"], "item": ["café", "007"], "reward": [4.5, 3], "time": [30, 20]}


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **options):
        (tmp_path / "log.csv").write_bytes(text.encode(encoding))
        return read_csv(tmp_path / "log.csv", Options(time="time", **options))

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
        (PLAIN.replace("\n", "\r\n"), "cp1252"),
        (PLAIN.replace(",", "\t"), "utf-16"),
        (PLAIN.replace(",", ";").replace(".", ","), "utf-8"),
        (
            "Ratings\n\n" + PLAIN.replace("user,", " User , ") + ",,,\nuser,item,reward,time",
            "utf-8",
        ),
        (PLAIN.replace("12", "12.0", 1), "utf-8"),
    ],
)
def test_the_usual_ways_to_save_a_table_read_alike(read, text, encoding):
    assert read(text, encoding) == EXPECTED


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,NA,1,1", "column 'item': 'NA' is a missing value"),
        ("1,1.23E+15,1,1", "rounded by a spreadsheet"),
        ("1,a,1,1.26E+09", "rounded by a spreadsheet"),
        ('1,a,"1,234",1', "decimal comma or a thousands separator"),
        ("1,a,good,1", "column 'reward': 'good' is not a plain number"),
        ("1,a,1,02/03/2024", "--time-format"),
        ("1,a,1,02032024", "--time-format"),
        ("1,a,4,5,1", "5 fields, but the header has 4"),
        ("1,a,4", "3 fields, but the header has 4"),
        ('1,"a,4,1\n1,b,4,2', "quotes"),
    ],
)
def test_a_doubtful_row_is_refused_with_its_line(read, row, message):
    with pytest.raises(ValueError, match=f"line 4.*{message}"):
        read(PLAIN + row)


def test_dates_are_read_in_the_given_format(read):
    text = "user,item,reward,time\n1,a,1,02/03/2024"
    assert read(text, time_format="%d/%m/%Y")["time"] == [datetime(2024, 3, 2)]
    with pytest.raises(ValueError, match="line 2.*does not match"):
        read(text, time_format="%Y/%m/%d")


def test_a_missing_or_repeated_column_is_refused(read):
    with pytest.raises(ValueError, match="no header with the columns.*'movie'"):
        read(PLAIN, item="movie")
    with pytest.raises(ValueError, match="several columns named 'item'"):
        read(PLAIN.replace("time", "time,item"))
