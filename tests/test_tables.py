from ioulab.system.tables import format_table


def test_text_stays_text_and_numbers_keep_their_digits():
    rows = [["Class", "mAP50"], ["007", 0.5], ["1e5", "+0.010"], ["True", None], ["a\nb\x1b", 12]]
    assert format_table(rows).splitlines() == [
        "Class   mAP50",
        "007     0.500",
        "1e5    +0.010",
        "True        -",
        "a b        12",
    ]


def test_wide_and_combining_characters_are_aligned():
    rows = [["Class", "P"], ["猫猫", 1], ["cafe\u0301", 2]]
    assert format_table(rows).splitlines() == ["Class  P", "猫猫   1", "cafe\u0301   2"]


def test_a_table_may_have_only_its_header():
    assert format_table([["Class", "P"]]) == "Class  P"
