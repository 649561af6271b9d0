from mircaps_core.printable import count_lines, counted


def test_nouns_agree_with_their_counts():
    assert [counted(1, "box"), counted(2000, "box"), counted(3, "entry"), counted(0, "key")] == [
        "1 box",
        "2,000 boxes",
        "3 entries",
        "0 keys",
    ]


def test_a_reason_that_starts_with_a_plural_agrees_with_a_count_of_one():
    counts = {"boxes left out": 1, "discoveries": 1, "images left out": 1, "rows left out": 2, "class renamed": 1}

    lines = [line.strip() for line in count_lines(counts)]

    assert lines == ["1  box left out", "1  discovery", "1  image left out", "2  rows left out", "1  class renamed"]
